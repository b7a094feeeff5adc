//! Runs libFuzzer on the target that `FUZZ_TARGET` names. `scripts/fuzz` builds and starts it.

#![no_main]

use std::{env, sync::LazyLock};

use paceline_fuzz::{Check, TARGETS};

static CHECK: LazyLock<Check> = LazyLock::new(|| {
    let wanted = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("FUZZ_TARGET names a folder of fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| CHECK(input));
