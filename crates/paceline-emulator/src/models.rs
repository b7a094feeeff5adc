//! The models that the emulator lists. It serves others too.

/// Each id with the shortest prefix that the vendor documents it to cache. Of two ids that start alike,
/// the longer comes first.
pub(crate) const MODELS: [(&str, u64); 14] = [
    ("claude-fable-5-2", 512),
    ("claude-fable-5", 512),
    ("claude-opus-5-5", 512),
    ("claude-sonnet-5-5", 512),
    ("claude-haiku-5-5", 512),
    ("claude-opus-5", 512),
    ("claude-sonnet-5", 1_024),
    ("claude-opus-4-8", 1_024),
    ("claude-opus-4-7", 2_048),
    ("claude-opus-4-6", 4_096),
    ("claude-sonnet-4-6", 1_024),
    ("claude-opus-4-5", 4_096),
    ("claude-sonnet-4-5", 1_024),
    ("claude-haiku-4-5", 4_096),
];

pub(crate) fn cache_minimum(model: &str) -> u64 {
    MODELS.iter().find(|(id, _)| model.starts_with(id)).map_or(1_024, |&(_, minimum)| minimum)
}
