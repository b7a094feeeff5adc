//! Fetches an ended batch's results, and says what is to become of the requests that have none.

use std::collections::{BTreeMap, HashSet};

use http::{HeaderMap, StatusCode};
use paceline_claude::{Fault, read_bill, read_fault, status_of_error_type};

use super::{
    api::{Api, RemoteError},
    events::{Events, RemoteEvent},
    submission::Submission,
};
use crate::{
    batch::{context::Context, progress::message_of, reader::Reader, result_line::ResultLine, summary::Stop},
    redact::without_quotes,
};

/// A request that was not billed.
pub enum Unfinished {
    /// With its id and its error's JSON.
    Errored {
        id: String,
        error: String,
        fault: Fault,
    },
    Expired,
    Cancelled,
}

#[derive(Default)]
pub struct Collected {
    pub unfinished: Vec<(u32, Unfinished)>,
    pub saved_by_cache: f64,
    /// The account is at fault for some error.
    pub stop: Option<Stop>,
}

/// Passes each success on as it comes.
pub async fn collect(
    api: &Api,
    id: &str,
    submission: &Submission,
    context: Context<'_>,
    events: &Events,
) -> Result<Collected, RemoteError> {
    let mut awaited: HashSet<_> = submission.rows(context.input).collect();
    let mut lines = api.results(id).await?;
    let mut collected = Collected::default();
    while let Some(line) = lines.next().await? {
        let Ok(ResultLine { custom_id, result }) = serde_json::from_slice(&line) else { continue };
        let id = submission.renamed_id(&custom_id).unwrap_or(&custom_id).to_owned();
        let Some(row) = context.input.row_of(&id).filter(|&row| awaited.remove(&(row as u32))) else {
            continue;
        };
        let unfinished = match (&*result.kind, result.message) {
            ("succeeded", Some(message)) => {
                let (tokens, bill) = read_bill(message.get().as_bytes(), true, context.models);
                let is_marked = submission.has_markers && !context.sharing.places(row).is_empty();
                collected.saved_by_cache += bill.map_or(0.0, |bill| bill.saved_by_cache);
                let message = message.get().to_owned();
                events.send(RemoteEvent::Succeeded { row, id, message, tokens, bill, is_marked }).await;
                continue;
            }
            ("errored", _) => {
                let stated = result.error();
                let error = stated.to_string();
                let status = stated["error"]["type"].as_str().and_then(status_of_error_type);
                let status = status
                    .and_then(|status| status.try_into().ok())
                    .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
                let fault = read_fault(status, &HeaderMap::new(), error.as_bytes());
                Unfinished::Errored { id, error, fault }
            }
            ("expired", _) => Unfinished::Expired,
            ("canceled", _) => Unfinished::Cancelled,
            // It may have been billed, so it must not be sent again.
            _ => return Err(RemoteError::Unanswered("a result is of an unknown kind".into())),
        };
        collected.unfinished.push((row as u32, unfinished));
    }
    if !awaited.is_empty() {
        return Err(RemoteError::Unanswered(format!("the results lack {} of the requests", awaited.len())));
    }
    hide_quotes(&mut collected.unfinished, api, context)
        .await
        .map_err(|error| RemoteError::Final(Stop::new("input_changed", &format!("{error:#}"))))?;
    collected.stop = collected.unfinished.iter().find_map(|(_, unfinished)| match unfinished {
        Unfinished::Errored { fault: Fault::Account(cause), error, .. } => {
            Some(Stop::new(cause, &message_of(error)))
        }
        _ => None,
    });
    Ok(collected)
}

/// An error may quote its request, which must be read again to see that.
async fn hide_quotes(
    unfinished: &mut [(u32, Unfinished)],
    api: &Api,
    context: Context<'_>,
) -> anyhow::Result<()> {
    let mut errors = BTreeMap::new();
    for (row, unfinished) in unfinished {
        if let Unfinished::Errored { error, .. } = unfinished {
            errors.insert(*row, error);
        }
    }
    let mut reader = Reader::new(context.input)?;
    reader.extend(errors.keys().copied());
    for error in errors.into_values() {
        let job = reader.next_job().await?.expect("there is a row for each error");
        *error = without_quotes(error, &api.headers, job.body.as_bytes());
    }
    Ok(())
}
