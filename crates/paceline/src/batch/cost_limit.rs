//! `--max-cost`. A request is sent only if the limit would hold even were it, and all that are out, to cost the most.

use std::cell::Cell;

use paceline_journal::text::dollars;

use super::summary::Stop;

/// Whole units add up the same in any order.
const UNITS_PER_DOLLAR: f64 = 1e9;

#[derive(Default)]
pub struct CostLimit {
    most: Option<f64>,
    spent: Cell<f64>,
    reserved: Cell<u64>,
}

impl CostLimit {
    pub fn new(most: f64, spent: f64) -> Self {
        Self { most: Some(most), spent: spent.into(), reserved: Cell::default() }
    }

    pub fn has_room_for(&self, cost: f64) -> bool {
        let committed = self.spent.get() + self.reserved.get() as f64 / UNITS_PER_DOLLAR;
        self.most.is_none_or(|most| committed + cost <= most)
    }

    pub fn reserve(&self, cost: f64) {
        self.reserved.update(|reserved| reserved.saturating_add(units(cost)));
    }

    pub fn release(&self, cost: f64) {
        self.reserved.update(|reserved| reserved.saturating_sub(units(cost)));
    }

    pub fn spend(&self, cost: f64) {
        self.spent.update(|spent| spent + cost);
    }

    /// No room will come free.
    pub fn is_settled(&self) -> bool {
        self.reserved.get() == 0
    }

    pub fn stop(&self) -> Stop {
        let spent = dollars(self.spent.get());
        let most = dollars(self.most.unwrap_or_default());
        Stop::new(
            "max_cost",
            &format!(
                "{spent} is spent, and with what unfinished calls may cost, the next request could pass the limit of {most}; raise --max-cost"
            ),
        )
    }
}

fn units(cost: f64) -> u64 {
    (cost * UNITS_PER_DOLLAR).ceil() as u64
}

pub fn parse_dollars(text: &str) -> Result<f64, &'static str> {
    let amount =
        text.trim().trim_start_matches('$').parse().ok().filter(|amount| (0.0..1e9).contains(amount));
    amount.ok_or("give an amount of US dollars, such as 25 or 0.50")
}
