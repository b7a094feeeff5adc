//! Makes one call as its plan says, and judges the outcome by what the upstream did.

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpStream},
    sync::atomic::Ordering::SeqCst,
    thread::sleep,
    time::Duration,
};

use super::{
    Check, Soak,
    line::Line,
    plan::{Ending, Habit, Lane, Plan, Refusal},
};
use crate::support::{Message, OVERLOADED_EVENT};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Whole,
    WholeAfterRetry,
    HungUp,
    Cut,
    Interrupted,
    ErrorRelayed,
    RefusalRelayed,
    TurnedAway,
}

pub struct Caller<'a> {
    pub soak: &'a Soak,
    pub gateway: SocketAddr,
    /// Kept from call to call, so that a second reply to one would be read by the next.
    pub line: Option<Line>,
}

pub fn request(plan: &Plan) -> String {
    let Plan { number, lane, .. } = plan;
    let (key, tenant) = match lane {
        Lane::NewKey | Lane::NewPool => (number.to_string(), *number),
        _ => (format!("{lane:?}"), number % 7),
    };
    let path = if *lane == Lane::Unpaced { "/count_tokens" } else { "" };
    let priority = ["normal", "interactive", "normal", "background"][*number as usize % 4];
    let (deadline, body) = (plan.deadline().unwrap_or(240.0), plan.request_body());
    format!(
        "POST /v1/messages{path} HTTP/1.1\r\nhost: gateway.test\r\nx-call: {number}\r\nx-api-key: {key}\r\n\
         paceline-tenant: {tenant}\r\npaceline-priority: {priority}\r\npaceline-deadline: {deadline}\r\n\
         content-length: {}\r\n\r\n{body}",
        body.len()
    )
}

impl Caller<'_> {
    pub fn call(&mut self, plan: &Plan) -> Option<Outcome> {
        let outcome = self
            .converse(plan)
            .unwrap_or_else(|error| Err((Check::OneOutcome, format!("no reply: {error}"))));
        outcome.map_err(|(check, what)| self.soak.fail(check, format!("{what}: {plan:?}"))).ok()
    }

    fn converse(&mut self, plan: &Plan) -> io::Result<Result<Outcome, (Check, String)>> {
        let mut line = match self.line.take() {
            Some(line) => line,
            None => Line::over(TcpStream::connect(self.gateway)?, Some(self.soak.patience)),
        };
        let request = request(plan);
        let (early, late) = request.split_at((plan.point * request.len() as f64) as usize);
        let pause = |milliseconds| sleep(Duration::from_millis(milliseconds).mul_f64(plan.point));
        match plan.habit {
            Habit::LeavesWhileSending => line.write(early)?,
            Habit::WritesSlowly => {
                line.write(early)?;
                pause(20);
                line.write(late)?;
            }
            _ => line.write(&request)?,
        }
        match plan.habit {
            Habit::LeavesWhileSending => pause(2),
            Habit::LeavesWhileWaiting => pause(20),
            Habit::LeavesDuringReply => _ = line.read_head()?,
            _ => {
                let mut reply = line.read_head()?;
                if plan.habit == Habit::ReadsSlowly {
                    pause(100);
                }
                let is_whole = match line.read_body(&mut reply) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                    ending => ending.is_ok(),
                };
                self.line = is_whole.then_some(line);
                return Ok(self.judge(plan, &reply, is_whole));
            }
        }
        line.hang_up(plan.is_abrupt);
        Ok(Ok(Outcome::HungUp))
    }

    fn judge(&self, plan: &Plan, reply: &Message, is_whole: bool) -> Result<Outcome, (Check, String)> {
        let seen = &self.soak.seen[plan.number as usize];
        let (has_run, attempts) = (seen.has_run.load(SeqCst), seen.attempts.load(SeqCst));
        let (expected, _) = plan.reply_body();
        let is_own =
            |code: &str| reply.header("x-call").is_empty() && is_whole && reply.text().contains(code);
        let is_relayed = reply.header("x-call") == plan.number.to_string();
        let is_broken = matches!(plan.ending, Ending::Cut | Ending::ResetUnanswered);
        let is_refusal = match plan.refusal {
            Refusal::Overloaded => reply.status() == 529,
            Refusal::ServerError => reply.status() == 500,
            Refusal::RateLimit => reply.status() == 429,
            Refusal::OverloadedEvent => reply.body == OVERLOADED_EVENT.as_bytes(),
        };
        let is_counted =
            plan.lane == Lane::Unpaced || reply.header("paceline-attempts") == attempts.to_string();
        let outcome = match (has_run, reply.status(), plan.ending) {
            _ if !is_counted => None,
            (false, 429, _) if attempts == 0 => {
                (plan.deadline().is_some() && is_own("paceline_deadline")).then_some(Outcome::TurnedAway)
            }
            (false, ..) => (is_relayed && is_whole && is_refusal).then_some(Outcome::RefusalRelayed),
            (true, 502, _) if is_broken => is_own("paceline_interrupted").then_some(Outcome::Interrupted),
            _ if !is_relayed => None,
            (true, status, Ending::Status(planned)) => {
                (status == planned && is_whole).then_some(Outcome::ErrorRelayed)
            }
            (true, 200, Ending::Cut) if is_whole => {
                return Err((Check::CutLooksCut, format!("{} bytes looked whole", reply.body.len())));
            }
            (true, 200, Ending::Cut) => expected.as_bytes().starts_with(&reply.body).then_some(Outcome::Cut),
            (true, 200, ending) if is_whole && reply.body == expected.as_bytes() => Some(match ending {
                Ending::ErrorEvent => Outcome::ErrorRelayed,
                _ if attempts > 1 => Outcome::WholeAfterRetry,
                _ => Outcome::Whole,
            }),
            _ => None,
        };
        let wrong = || format!("{} {:?} after {attempts} attempts", reply.line, reply.headers);
        outcome.ok_or_else(|| (Check::OneOutcome, wrong()))
    }
}
