//! Which of the API's paths a request means, under each way in which clients join a base URL and a path.

use http::{Method, Uri};

const MESSAGES: &str = "/v1/messages";
/// Some clients take the base URL to include `/v1`, and ask for these without it.
const RESOURCES: [&str; 4] = ["messages", "models", "files", "skills"];

/// The usual spelling of `target`, if that is another.
pub fn respelled(target: &Uri) -> Option<Uri> {
    let path = target.path();
    let mut rest = path.trim_start_matches('/');
    while let Some(after) = rest.strip_prefix("v1/") {
        rest = after.trim_start_matches('/');
    }
    let is_usual = path.strip_prefix("/v1/") == Some(rest);
    if is_usual || !RESOURCES.contains(&rest.split('/').next()?) {
        return None;
    }
    let query = target.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("/v1/{rest}{query}").parse().ok()
}

/// A company gateway's own prefix may stand before the path.
pub fn is_messages_call(method: &Method, target: &Uri) -> bool {
    method == Method::POST && target.path().trim_end_matches('/').ends_with(MESSAGES)
}

/// Any other path would show one team another's files, or get round its budget.
pub fn is_open_to_tokens(method: &Method, target: &Uri) -> bool {
    let path = target.path().trim_end_matches('/');
    let is_model = |id: &str| {
        id.starts_with(char::is_alphanumeric)
            && id.chars().all(|it| it.is_ascii_alphanumeric() || "-_.:@".contains(it))
    };
    match *method {
        Method::POST => [MESSAGES, "/v1/messages/count_tokens"].contains(&path),
        Method::GET => path == "/v1/models" || path.strip_prefix("/v1/models/").is_some_and(is_model),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_apis_own_resources_are_respelled() {
        for (target, expected) in [
            ("/messages?beta=true", Some("/v1/messages?beta=true")),
            ("//v1/messages", Some("/v1/messages")),
            ("/v1//messages", Some("/v1/messages")),
            ("/v1/v1/messages/count_tokens", Some("/v1/messages/count_tokens")),
            ("/files/file_1", Some("/v1/files/file_1")),
            ("/v1/messages/", None),
            ("/v1/models", None),
            ("/api/hello", None),
            ("/", None),
        ] {
            let found = respelled(&target.parse().unwrap()).map(|uri| uri.to_string());
            assert_eq!(found.as_deref(), expected, "{target}");
        }
    }
}
