//! How the nodes divide a limit while they cannot hear each other. All use nearly the same figures, so the
//! portions add up to about the whole.

use std::time::Duration;

/// Nodes come back one by one, so for this long after our return the others may still be spending unseen.
pub(super) const RETURN_SPREAD: Duration = Duration::from_secs(3);
/// The part of a limit that is split evenly, so that a node that was idle can still send.
const EVEN_PART: f64 = 0.25;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portion {
    pub nodes: u32,
    /// This node's part of the fleet's recent use.
    pub used: f64,
    /// The part of the nodes with lower numbers.
    pub used_before: f64,
}

impl Portion {
    pub fn part(self) -> f64 {
        EVEN_PART / f64::from(self.nodes) + (1.0 - EVEN_PART) * self.used
    }

    /// Whole slots, at least one. Neighbours round at the same point, so none is lost or given twice.
    pub fn slots(self, cap: u32) -> f64 {
        let cap = f64::from(cap);
        let nodes = f64::from(self.nodes);
        let even = (EVEN_PART * cap / nodes).floor().max(1.0);
        let rest = (cap - even * nodes).max(0.0);
        even + (rest * (self.used_before + self.used)).round() - (rest * self.used_before).round()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_slots_add_up_to_the_cap() {
        for uses in [&[0.32, 0.35, 0.33][..], &[0.9, 0.05, 0.05], &[0.0, 1.0], &[0.125; 8]] {
            let nodes = uses.len() as u32;
            let portion =
                |node: usize| Portion { nodes, used: uses[node], used_before: uses[..node].iter().sum() };
            for cap in 1..200 {
                let slots: Vec<_> = (0..uses.len()).map(|node| portion(node).slots(cap)).collect();
                assert_eq!(slots.iter().sum::<f64>(), f64::from(cap.max(nodes)), "{uses:?} {cap}");
                assert!(slots.iter().all(|&slots| slots >= 1.0));
            }
        }
    }
}
