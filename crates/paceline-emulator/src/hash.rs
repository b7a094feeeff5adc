//! Hashes that stay the same across platforms and compiler versions, as a seed's results must.

pub(crate) fn of_text(text: &str) -> u64 {
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    chain(0, text.bytes().fold(0xcbf2_9ce4_8422_2325, fnv))
}

/// The hash of `next` following `before`. The mixing is SplitMix64's.
pub(crate) fn chain(before: u64, next: u64) -> u64 {
    let mut x = before.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(next).wrapping_add(1);
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
