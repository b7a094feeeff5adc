//! The SQLite record of attempts, the dead letters, and the diagnosis drawn from them.

mod clock;
mod database;
pub mod diagnosis;
pub mod evidence;
mod journal;
mod letters;
mod period;
mod reader;
mod retention;
mod rows;
pub mod sums;
pub mod text;
mod writer;

pub use clock::now_ms;
pub use database::{Error, VERSION};
pub use journal::{Health, Journal, LONGEST_WAIT};
pub use letters::{CallIdentity, Failure, Letter, Source, Step};
pub use period::Period;
pub use reader::{Reader, purge_letters};
pub use retention::Retention;
