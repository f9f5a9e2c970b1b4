//! Every answer accounts for all that happened.

mod views;
