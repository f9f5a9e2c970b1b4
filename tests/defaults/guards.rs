//! A guard stops the agent, and costs the user's own programs nothing.
