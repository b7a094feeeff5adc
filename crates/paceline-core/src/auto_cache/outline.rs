//! Where a prompt can take cache breakpoints, and the API's rules for them.

use std::time::Duration;

use crate::Digest;

pub const SHORT_LIFETIME: Duration = Duration::from_mins(5);
pub const LONG_LIFETIME: Duration = Duration::from_hours(1);
const MOST_BREAKPOINTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// Tools and the system prompt.
    Setup,
    User,
    Assistant,
}

/// The end of one block.
#[derive(Clone, Debug)]
pub struct Place {
    /// Of the prompt up to here.
    pub digest: Digest,
    /// An estimate of the same.
    pub tokens: f64,
    /// Its place among the prompt's blocks, which is the same in every prompt with this prefix.
    pub number: u32,
    pub section: Section,
    /// It is of a kind that takes a breakpoint, and has none.
    pub can_mark: bool,
    /// The lifetime of the caller's own breakpoint.
    pub breakpoint: Option<Duration>,
}

/// A prompt's places that are long enough to cache or have a breakpoint, shortest first.
#[derive(Clone, Debug, Default)]
pub struct Outline(pub Vec<Place>);

/// A breakpoint to add, at the [`Place`] of that number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub number: u32,
    pub lifetime: Duration,
}

impl Outline {
    pub fn has_breakpoints(&self) -> bool {
        self.0.iter().any(|place| place.breakpoint.is_some())
    }

    /// The deepest of the `wanted` that the API allows, in order. Long lifetimes must come before short ones.
    pub fn fit(&self, wanted: &[Marker]) -> Vec<Marker> {
        let own = || self.0.iter().filter_map(|place| Some((place.number, place.breakpoint?)));
        let room = MOST_BREAKPOINTS.saturating_sub(own().count());
        let mut markers = Vec::new();
        let mut longest_later = Duration::ZERO;
        for place in self.0.iter().rev() {
            longest_later = longest_later.max(place.breakpoint.unwrap_or_default());
            let marker = wanted.iter().find(|marker| marker.number == place.number);
            let Some(marker) = marker.filter(|_| place.can_mark && markers.len() < room) else { continue };
            let earlier = own().filter(|&(number, _)| number < place.number);
            let shortest_earlier = earlier.map(|(_, lifetime)| lifetime).min().unwrap_or(LONG_LIFETIME);
            longest_later = longest_later.max(marker.lifetime.min(shortest_earlier));
            markers.push(Marker { number: place.number, lifetime: longest_later });
        }
        markers.reverse();
        markers
    }
}
