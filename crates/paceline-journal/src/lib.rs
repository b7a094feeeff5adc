//! The SQLite record of attempts, the dead letters, and the diagnosis drawn from them.

pub mod diagnosis;

#[derive(Clone, Default)]
pub struct Journal {}
