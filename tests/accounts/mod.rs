//! Every answer accounts for all that happened.

mod capture;
mod tree;
mod views;
