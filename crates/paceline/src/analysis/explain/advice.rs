//! The words for each cause: what happened, whether waiting helps, and what to change.

use paceline_core::{Cause, Refusal};
use paceline_journal::text::{number, span};
use serde::Serialize;

const PACE: &str = "`paceline exec -- COMMAND` paces calls to fit.";

pub struct Facts<'a> {
    pub is_error: bool,
    pub cause: Option<Cause>,
    pub status: Option<u16>,
    /// The code of one of Paceline's own errors.
    pub own: Option<&'a str>,
    pub refusal: &'a Refusal,
    pub limit: Option<u64>,
    pub lifts_at: Option<&'a str>,
    pub shows_input_budget: bool,
}

#[derive(Serialize)]
pub struct Advice {
    pub meaning: String,
    /// Whether the same call can succeed after a wait of seconds or minutes.
    pub waiting_helps: bool,
    pub wait: String,
    pub remedy: String,
}

enum Wait {
    /// With what to do if the reply does not say how long.
    Helps(&'static str),
    Useless(String),
}

const REFILLS: Wait = Wait::Helps("The budget refills continuously, usually within a minute.");
const BACK_OFF: Wait = Wait::Helps("Back off for 1, 2, 4 and 8 s, with jitter.");
const COME_BACK: Wait = Wait::Helps("Wait for as long as the reply's retry-after says.");

type Words = (String, Wait, String);

pub fn advise(facts: &Facts) -> Advice {
    let (meaning, wait, remedy) = match (facts.own.and_then(own_error), facts.cause) {
        (Some(words), _) => words,
        (None, Some(cause)) => refusal(cause, facts),
        (None, None) => ordinary(facts),
    };
    let waiting_helps = matches!(wait, Wait::Helps(_));
    let wait = match (wait, facts.refusal.retry_after) {
        (Wait::Helps(_), Some(time)) => format!("Helps. Wait at least {}.", span(time.as_secs_f64())),
        (Wait::Helps(how), None) => format!("Helps. {how}"),
        (Wait::Useless(why), _) => why,
    };
    Advice { meaning, waiting_helps, wait, remedy }
}

fn words(meaning: impl Into<String>, wait: Wait, remedy: impl Into<String>) -> Words {
    (meaning.into(), wait, remedy.into())
}

fn never() -> Wait {
    Wait::Useless("Does not help: the same call will fail again.".into())
}

fn refusal(cause: Cause, facts: &Facts) -> Words {
    let of_limit =
        facts.limit.map(|limit| format!(" of {} a minute", number(limit as f64))).unwrap_or_default();
    let until_lifted = |otherwise: &str| {
        let asked = facts.refusal.retry_after.filter(|_| cause == Cause::Subscription);
        let when = facts.lifts_at.map(|time| format!("It lifts on {time}."));
        let when = when.or(asked.map(|time| format!("It lifts in {}.", span(time.as_secs_f64()))));
        Wait::Useless(format!("Retries do not help. {}", when.as_deref().unwrap_or(otherwise)))
    };
    match cause {
        Cause::Requests => words(
            format!("The request limit{of_limit} was reached. A burst of a second or two can trip it."),
            REFILLS,
            format!("Space calls evenly, merge small ones, or use Message Batches. {PACE}"),
        ),
        Cause::InputTokens => {
            let doubt = " Without the reply's headers, this looks the same as an oversize prompt: one that is \
                         larger than the whole limit, which waiting will not get through.";
            let doubt = if facts.shows_input_budget { "" } else { doubt };
            words(
                format!("The input-token limit{of_limit} was reached.{doubt}"),
                REFILLS,
                format!(
                    "Cache repeated prefixes, since cache reads do not count, and trim the largest prompts. \
                     Lowering max_tokens does not help. {PACE}"
                ),
            )
        }
        Cause::OutputTokens => words(
            format!("The output-token limit{of_limit} was reached."),
            REFILLS,
            format!("Ask for shorter replies, and fewer at once. Lowering max_tokens does not help. {PACE}"),
        ),
        Cause::Workspace => words(
            format!("The workspace's own limit{of_limit} was reached; the organization may have room."),
            REFILLS,
            format!("Have an admin raise the workspace's limit in the Console. {PACE}"),
        ),
        Cause::Ramp => {
            let figure = |tokens: Option<u64>, otherwise: &str| {
                tokens.map_or(otherwise.into(), |tokens| format!("{} tokens", number(tokens as f64)))
            };
            let level = figure(facts.refusal.ramp.allowance, "the level that last succeeded");
            let step = figure(facts.refusal.ramp.step, "one small step");
            words(
                format!(
                    "Usage rose faster than the ramp allows, though it may be under the limit{of_limit}."
                ),
                Wait::Helps("Wait for the next minute, and resume slowly."),
                format!("Keep each minute to {level}, then add at most {step} a minute. {PACE}"),
            )
        }
        Cause::Concurrency => words(
            "The organization had too many calls in flight at once, across all models.",
            Wait::Helps("Retry when a running call has finished."),
            format!("Run fewer calls at once; the per-minute budgets are not the trouble. {PACE}"),
        ),
        Cause::Overloaded => words(
            "The API is overloaded. This is not one of your limits.",
            BACK_OFF,
            "Retry. If it lasts, try another model or Message Batches.",
        ),
        Cause::ServerError => words(
            "The API failed on its side. This is not one of your limits.",
            BACK_OFF,
            "Retry. If it lasts, give the request id to the API's support.",
        ),
        Cause::Unreachable => words(
            "No connection was made, so nothing was sent or billed.",
            BACK_OFF,
            "It is safe to retry. Check the base URL, the proxy and the network, and that any gateway is running.",
        ),
        Cause::Interrupted => words(
            "The call timed out or its connection broke. It may have run, and been billed.",
            BACK_OFF,
            "Resend it only if running twice is acceptable. Stream long replies, or raise the timeout.",
        ),
        Cause::Unknown => words(
            "A 429 that names none of the per-minute budgets.",
            Wait::Helps("Back off with jitter. A limit per hour or per day may take that long."),
            "Send less of what the message names. The reply's headers (`curl -i`) may show more.",
        ),
        Cause::SpendCap if facts.own.is_some() => words(
            "The tenant has spent its budget in Paceline, which did not send the call.",
            until_lifted("A budget is renewed at 00:00 UTC, each day or each month."),
            "Raise the tenant's budget in the gateway's settings, and send the gateway SIGHUP.",
        ),
        Cause::SpendCap => words(
            "A spend limit was reached, or the credit is used up. This is billing, not pace.",
            until_lifted("A monthly cap lifts at 00:00 UTC on the 1st; credit does not return by itself."),
            "Stop retrying. Raise the spend limit or the tier, or add credit, in the Console.",
        ),
        Cause::Oversize if facts.own.is_some() => words(
            "The request's body is over 128 MB or its memory, so Paceline did not send it.",
            never(),
            "Split it.",
        ),
        Cause::Oversize => words(
            format!(
                "This one prompt is larger than the whole input-token limit{of_limit}: the budget was full."
            ),
            never(),
            "Shorten or split the prompt, send it through Message Batches, or ask for a higher limit.",
        ),
        Cause::NotEntitled => words(
            "The account has no allowance for something that the call uses, such as long context or fast mode.",
            never(),
            "Send the call without it, or have it enabled. Other calls are not affected.",
        ),
        Cause::Subscription => words(
            "A claude.ai subscription's usage is spent. This is not an API rate limit.",
            until_lifted("It lifts when the usage window resets, in hours or days."),
            "Wait for the reset, turn on extra usage, or use an API key.",
        ),
    }
}

/// `None` for those that their cause explains.
fn own_error(code: &str) -> Option<Words> {
    let (meaning, wait, remedy) = match code {
        "deadline" => (
            "Paceline turned the call away unsent: the line for a limit is longer than its deadline.",
            COME_BACK,
            "Retry, or raise paceline-deadline and the SDK's timeout. `paceline diagnose` says what to change.",
        ),
        "queue_full" => (
            "Paceline turned the call away unsent: its queue is full.",
            COME_BACK,
            "Retry, and start fewer calls at once. `paceline diagnose` says what to change.",
        ),
        "shutting_down" => {
            ("Paceline was shutting down, and did not send the call.", BACK_OFF, "Retry once it runs again.")
        }
        "body_cut_short" => ("The request's body did not reach Paceline whole.", BACK_OFF, "Send it again."),
        "invalid_header" | "not_a_path" => (
            "Paceline rejected the request. This is not a rate limit.",
            never(),
            "Change what the message names.",
        ),
        _ => return None,
    };
    Some(words(meaning, wait, remedy))
}

fn ordinary(facts: &Facts) -> Words {
    if !facts.is_error {
        return words("These headers show no error.", Wait::Useless("Not needed.".into()), "None needed.");
    }
    let (wait, remedy) = match facts.status {
        Some(401) => (never(), "Check the API key: it is missing, mistyped or revoked."),
        Some(403) => (never(), "Check what the key and its workspace may use."),
        Some(404) => (never(), "Check the model's name and the path."),
        Some(408) => (BACK_OFF, "Send it again."),
        Some(413) => (never(), "Send a smaller body."),
        _ => (never(), "Change what the message names."),
    };
    words("An ordinary error, not a rate limit.", wait, remedy)
}
