//! What is accepted before any connection is made.

use paceline_governor::{Store, StoreError};

use crate::support::open;

#[test]
fn a_store_shows_its_address_and_no_password() {
    for (url, shown) in [
        ("redis://localhost", "redis://localhost"),
        ("redis://hunter2@localhost/", "redis://localhost/"),
        ("rediss://ann:hunter2@[::1]:7000/3", "rediss://[::1]:7000/3"),
        ("VALKEYS://:hunter2@hunter2@[::1]\n", "valkeys://[::1]"),
        ("rediss+cluster://:hunter2%2F@a:1,b:2", "rediss+cluster://a:1,b:2"),
        (
            "valkey+sentinel://:hunter2@a,b:2/main/1?sentinel_password=hunter2",
            "valkey+sentinel://a,b:2/main/1",
        ),
    ] {
        let store = open(url);
        assert_eq!((store.to_string(), format!("{store:?}")), (shown.into(), format!("Store({shown})")));
    }
}

#[test]
fn a_malformed_url_is_explained_without_its_password() {
    for (url, cause) in [
        ("hunter2@localhost:6379", "start it with"),
        ("http://:hunter2@localhost", "start it with"),
        ("redis+hunter2://localhost", "start it with"),
        ("redis://:hunter2@", "host"),
        ("redis://:hunter2", "host"),
        ("redis://ann:hunter2", "port"),
        ("redis://::1", "brackets"),
        ("redis://:hunter2@localhost:65536", "port"),
        ("redis://:hunter2/x@localhost", "percent-encode"),
        ("redis://:x#hunter2@localhost", "percent-encode"),
        ("redis://:hunter2%FF@localhost", "UTF-8"),
        ("redis://localhost/hunter2", "database"),
        ("redis://localhost?password=hunter2", "options"),
        ("redis://a,b", "several hosts"),
        ("redis+cluster://a,b/1", "database 0"),
        ("redis+cluster://a,", "host"),
        ("redis+sentinel://:hunter2@a,b", "name the primary"),
        ("redis+sentinel://:hunter2@a/ma\u{1b}in", "control character"),
        ("redis+sentinel://a/main?sentinel_password=x@hunter2", "percent-encode"),
        ("redis+sentinel://a/main?sentinel_password=x&hunter2", "only options"),
    ] {
        let error = Store::redis(url, "test").unwrap_err();
        let said = format!("{error} {error:?}");
        assert!(error.is_fatal() && said.contains(cause) && !said.contains("hunter2"), "{url}: {said}");
    }
}

#[test]
fn a_prefix_that_could_split_the_keys_between_slots_is_refused() {
    for prefix in ["", "}a", "{a}", "a b", &"a".repeat(101)] {
        assert_eq!(Store::redis("redis://localhost", prefix).unwrap_err(), StoreError::MalformedPrefix);
    }
}
