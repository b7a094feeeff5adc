//! The files that people give to commands, and those that commands write for them.

mod cache_forecast;
pub mod lines;
mod output;
mod replace;

pub(crate) use cache_forecast::{CacheForecast, MOST_PREFIXES, written_for_hour};
pub(crate) use output::OutputFile;
pub(crate) use replace::{replace, sync_name};
