"""The benchmark behind scripts/bench. It uses RewindFS only as a user can."""
