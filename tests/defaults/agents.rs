//! Guards hold for agents as people start them, and a hook is cheap on any input.
