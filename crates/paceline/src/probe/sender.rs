//! Sends calls on a schedule, within the token cap.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use paceline_claude::Models;
use tokio::time::{Instant, sleep_until};

use super::{
    call::{Call, Fate, Transport},
    sample::{Sample, Shape},
};

/// What one step sends.
#[derive(Clone, Copy)]
pub struct Load {
    pub calls: usize,
    pub per_minute: f64,
    pub most_in_flight: usize,
    pub shape: Shape,
}

pub struct Sender<'a, T> {
    transport: &'a T,
    models: Arc<Models>,
    pub sample: Sample,
    /// In the order in which they ended.
    pub calls: Vec<Call>,
    /// Tokens. A call counts as the most that it can cost, until its reply says what it did.
    pub spent: u64,
    flights: FuturesUnordered<LocalBoxFuture<'a, (Call, u64)>>,
    began: Instant,
    last_start: Option<Instant>,
}

impl<'a, T: Transport> Sender<'a, T> {
    pub fn new(transport: &'a T, sample: Sample, models: Models) -> Self {
        Self {
            transport,
            models: Arc::new(models),
            sample,
            calls: Default::default(),
            spent: Default::default(),
            flights: Default::default(),
            began: Instant::now(),
            last_start: Default::default(),
        }
    }

    pub fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    /// Starts the calls until `is_enough` of those that have ended. False if the next could pass `cap`.
    pub async fn send(
        &mut self,
        step: usize,
        load: Load,
        cap: u64,
        is_enough: impl Fn(&[Call]) -> bool,
    ) -> bool {
        let gap = Duration::from_secs_f64(60.0 / load.per_minute);
        for _ in 0..load.calls {
            let due = self.last_start.map_or_else(Instant::now, |last| last + gap);
            loop {
                tokio::select! {
                    biased;
                    Some((call, most)) = self.flights.next() => self.settle(call, most),
                    () = sleep_until(due), if self.flights.len() < load.most_in_flight => break,
                }
                if is_enough(&self.calls) {
                    return true;
                }
            }
            let (body, most) = self.sample.call(self.calls.len() + self.flights.len(), load.shape);
            if self.spent.saturating_add(most) > cap {
                return false;
            }
            self.spent += most;
            // A timer that is a little late does not slow the rate, and a pause is not made up in a burst.
            self.last_start = Some(if due.elapsed() < gap / 2 { due } else { Instant::now() });
            let transport = self.transport;
            let models = self.models.clone();
            let model = self.sample.model.clone();
            let began = self.began;
            let flight = async move {
                let sent = began.elapsed().as_secs_f64();
                let reply = transport.send(body, load.shape.output).await;
                let mut call = Call::new(step, load.shape, sent, began.elapsed().as_secs_f64());
                call.read(reply, &model, &models);
                (call, most)
            };
            self.flights.push(flight.boxed_local());
        }
        true
    }

    /// Waits for the calls in flight.
    pub async fn wait_for_calls(&mut self) {
        while let Some((call, most)) = self.flights.next().await {
            self.settle(call, most);
        }
    }

    fn settle(&mut self, call: Call, most: u64) {
        let cost = match call.fate {
            Fate::Served => call.tokens.prompt().saturating_add(call.tokens.output),
            Fate::Failed { may_have_run: true } => most,
            _ => 0,
        };
        self.spent = (self.spent - most).saturating_add(cost);
        if call.is_served() && call.shape == Shape::default() {
            self.sample.on_count(call.tokens.prompt());
        }
        self.calls.push(call);
    }
}
