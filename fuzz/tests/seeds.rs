//! The fuzzer's starting inputs, among which is each case that it has found.

use std::{fs, path::Path};

#[test]
fn every_parser_keeps_its_promises_on_its_seeds() {
    for (target, check) in paceline_fuzz::TARGETS {
        for seed in fs::read_dir(Path::new("seeds").join(target)).unwrap() {
            let path = seed.unwrap().path();
            println!("{}", path.display());
            check(&fs::read(path).unwrap());
        }
    }
}
