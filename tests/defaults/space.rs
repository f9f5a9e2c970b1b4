//! What is kept when the quota or the disk is full, and for how long.
