//! A report of cards with text, tables and plots, for any command to fill and write as one file.

use anyhow::Result;
use serde::Serialize;

use super::page;
use crate::files::OutputFile;

#[derive(Serialize)]
pub struct Sheet {
    pub title: String,
    /// Shown in the page's header.
    pub subject: String,
    /// Each with its heading.
    pub cards: Vec<(String, Vec<Block>)>,
}

/// Every string is shown as text, never as markup.
#[derive(Serialize)]
#[serde(tag = "kind", content = "content", rename_all = "snake_case")]
pub enum Block {
    /// The tone is `good`, `warn` or `bad`.
    Verdict {
        tone: &'static str,
        text: String,
    },
    List(Vec<String>),
    Table {
        heads: Vec<String>,
        rows: Vec<Vec<String>>,
        first_numeric: usize,
    },
    Plots(Vec<Plot>),
}

#[derive(Default, Serialize)]
pub struct Plot {
    pub title: String,
    /// Rising.
    pub xs: Vec<f64>,
    pub x_unit: Unit,
    pub series: Vec<Series>,
    pub unit: Unit,
    /// The top of the axis. Higher values are cut off.
    pub top: Option<f64>,
    /// Where to draw a dashed line.
    pub limit: Option<f64>,
}

#[derive(Serialize)]
pub struct Series {
    pub name: String,
    /// `requests`, `input_tokens`, `output_tokens`, `neutral`, `good`, `warn` or `bad`.
    pub color: &'static str,
    /// One for each of the plot's `xs`. `None` leaves a gap.
    pub values: Vec<Option<f64>>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    #[default]
    Count,
    /// From 0 to 1, shown as a percentage.
    Share,
    Seconds,
}

impl Sheet {
    pub fn write(&self, file: &OutputFile) -> Result<()> {
        file.write_page(&page::sheet(self)?)
    }
}
