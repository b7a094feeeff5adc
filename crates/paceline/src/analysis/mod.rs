//! The commands that read journals and people's files, and send nothing.

pub(crate) mod dead_letters;
pub(crate) mod diagnose;
pub(crate) mod estimate;
pub mod explain;
mod journals;
pub(crate) mod simulate;
pub(crate) mod usage;
