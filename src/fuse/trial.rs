//! Finds out whether a caller gets on faster with a pinned serving thread or without.
//!
//! Where waking a core is cheap, two cores beat one, and the difference between machines is large.
//! So the way that is behind gets a lap now and then, and is compared with the laps around it.

/// The lead is capped, so that a few trials can turn it when the work changes.
const MOST_LEAD: f64 = 6.0;
/// A lap that is this much faster wins one point. One comparison wins no more than `MOST_POINTS`.
const POINT: f64 = 1.25;
const MOST_POINTS: f64 = 3.0;
/// Pinning leaves a core to other programs, so it wins a tie.
const HEAD_START: f64 = 0.3;

#[derive(Debug, Default)]
pub struct StrategyTrial {
    /// By how many points pinning is ahead.
    lead: f64,
    laps_since_trial: u32,
    is_pinned: bool,
    /// Whether the lap before this one was pinned, and its pace.
    last: Option<(bool, f64)>,
}

impl StrategyTrial {
    /// Returns whether to pin the next lap. `pace` is that of the lap which has ended, if it was
    /// run as the last call chose.
    pub fn lap(&mut self, pace: Option<f64>) -> bool {
        if let Some(((was_pinned, before), now)) = self.last.zip(pace)
            && was_pinned != self.is_pinned
        {
            let gain = if self.is_pinned {
                now / before
            } else {
                before / now
            };
            let points = gain.log(POINT).clamp(-MOST_POINTS, MOST_POINTS) + HEAD_START;
            self.lead = (self.lead + points).clamp(-MOST_LEAD, MOST_LEAD);
        }
        self.last = pace.map(|pace| (self.is_pinned, pace));
        self.laps_since_trial += u32::from(pace.is_some());
        let is_trial = pace.is_some() && self.laps_since_trial >= 2 << self.lead.abs() as u32;
        if is_trial {
            self.laps_since_trial = 0;
        }
        self.is_pinned = (self.lead >= 0.0) != is_trial;
        self.is_pinned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_gets_most_laps_despite_noise_and_when_the_work_changes() {
        let (mut trial, mut noise) = (StrategyTrial::default(), fastrand::Rng::with_seed(1));
        let mut is_pinned = trial.lap(None);
        for gain in [1.5, 0.8, 1.5, 0.8] {
            let mut on_faster = 0;
            for _ in 0..5000 {
                on_faster += u32::from(is_pinned == (gain > 1.0));
                let pace = if is_pinned { gain } else { 1.0 } * (0.8 + 0.4 * noise.f64());
                is_pinned = trial.lap(Some(pace));
            }
            assert!(
                (4500..5000).contains(&on_faster),
                "{on_faster} laps at a gain of {gain}"
            );
        }
    }
}
