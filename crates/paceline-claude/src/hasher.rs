//! Keyed digests, so that keys and prompts can be compared but neither kept nor guessed.

use std::fmt;

use paceline_core::Digest;

#[derive(Clone)]
pub struct Hasher {
    secret: [u8; 32],
}

impl Hasher {
    pub fn new(secret: [u8; 32]) -> Self {
        Self { secret }
    }

    /// The same on every node of a fleet. Without a `secret`, whoever can read the store can test a guess
    /// at a prompt against its digest.
    pub fn for_fleet(prefix: &str, secret: &str) -> Self {
        Self::new(blake3::derive_key(
            "Paceline fleet digests, layout 1",
            format!("{prefix}\0{secret}").as_bytes(),
        ))
    }

    pub fn digest(&self, bytes: &[u8]) -> Digest {
        shorten(blake3::keyed_hash(&self.secret, bytes))
    }

    /// The digests of `bytes[..end]` for ascending `ends`, in one pass.
    pub(crate) fn digest_prefixes(&self, bytes: &[u8], ends: impl Iterator<Item = usize>) -> Vec<Digest> {
        let mut state = blake3::Hasher::new_keyed(&self.secret);
        ends.map(|end| shorten(state.update(&bytes[state.count() as usize..end]).finalize())).collect()
    }
}

impl fmt::Debug for Hasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hasher").finish_non_exhaustive()
    }
}

fn shorten(hash: blake3::Hash) -> Digest {
    Digest(u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
}
