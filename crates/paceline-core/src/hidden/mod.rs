//! Limits that no header states. Each is learned from its first refusal and then probed upwards.

mod burst;
mod concurrency;
mod probe;
mod ramp;
mod spacing;

pub(crate) use burst::Burst;
pub(crate) use concurrency::{Concurrency, Slot};
pub(crate) use ramp::{Ramp, RampLesson, RampRefusal};
pub(crate) use spacing::{Spacing, SpacingLesson};
