//! Two public traces of production arrivals, which are not part of the repository.

use std::{fs::File, io::read_to_string, path::Path};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use jiff::civil::DateTime;
use serde::Deserialize;

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub seconds: f64,
    pub input: u64,
    pub output: u64,
}

fn text(path: &Path) -> Result<String> {
    File::open(path)
        .and_then(|file| read_to_string(GzDecoder::new(file)))
        .with_context(|| format!("cannot read {}", path.display()))
}

pub fn azure(folder: &Path) -> Result<Vec<Arrival>> {
    let mut first: Option<DateTime> = None;
    let read = |line: &str| {
        let [time, input, output] = line.split(',').collect::<Vec<_>>()[..] else { return None };
        let time: DateTime = time.parse().ok()?;
        let seconds = time.duration_since(*first.get_or_insert(time)).as_secs_f64();
        Some(Arrival { seconds, input: input.parse().ok()?, output: output.parse().ok()? })
    };
    let text = text(&folder.join("AzureLLMInferenceTrace_code.csv.gz"))?;
    text.lines()
        .skip(1)
        .map(read)
        .collect::<Option<_>>()
        .context("the Azure trace has a line that is not time, input, output")
}

pub fn mooncake(folder: &Path) -> Result<Vec<Arrival>> {
    #[derive(Deserialize)]
    struct Line {
        timestamp: f64,
        input_length: u64,
        output_length: u64,
    }
    let read = |line| {
        let Line { timestamp, input_length, output_length } = serde_json::from_str(line)?;
        Ok(Arrival { seconds: timestamp / 1000.0, input: input_length, output: output_length })
    };
    text(&folder.join("mooncake_conversation_trace.jsonl.gz"))?.lines().map(read).collect()
}
