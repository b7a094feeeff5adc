use std::fs;

use super::*;

#[test]
fn with_no_journal_it_says_what_to_do() {
    let home = Home::new("");
    let (has_succeeded, output, complaints) = run(&home, "diagnose");
    assert!(has_succeeded);
    assert_says(&output, "nothing to diagnose");
    assert_says(&complaints, "paceline exec");
    assert_eq!(json_of(&home, "diagnose")["pools"], json!([]));
    assert!(!home.path("state").exists());
}

#[test]
fn it_names_the_cause_with_the_gateway_running_or_stopped() {
    let rig = Rig::new("observe = true\n");
    for _ in 0..25 {
        rig.exchange(&call_to(ODD_MODEL), &[served(50, 1)]);
    }
    let text = once_it_says("25 attempts", || output_of(&rig.home, "diagnose"));
    assert_says(text.lines().next().unwrap(), "\\u202emodel: bound by the request limit of 50");

    let home = rig.stop();
    let diagnosis = json_of(&home, "diagnose --html report.html");
    let pool = &diagnosis["pools"][0];
    assert_eq!((&pool["cause"], &pool["attempts"]), (&json!("requests"), &json!(25)));
    let report = fs::read_to_string(home.path("report.html")).unwrap();
    assert_says(&report, "bound by the request limit of 50");
    [text, diagnosis.to_string(), report].iter().for_each(|text| assert_is_fit_to_share(text));
    assert_says(&run(&home, "diagnose --html absent/report.html").2, "cannot write a report");
}

#[test]
fn since_takes_a_number_and_a_unit() {
    let rig = Rig::new("");
    rig.exchange(&call(), &[served(50, 49)]);
    let home = rig.stop();
    for since in ["90s", "15m", "1.5h", "2h30m", "7d", "9000w"] {
        assert_eq!(
            json_of(&home, &format!("diagnose --since {since}"))["pools"][0]["attempts"],
            1,
            "{since}"
        );
    }
    assert_eq!(json_of(&home, "diagnose --since 0s")["pools"], json!([]));
    for since in ["5", "soon", "99999999999999999999d"] {
        let (has_succeeded, _, complaints) = run(&home, &format!("diagnose --since={since}"));
        assert!(!has_succeeded);
        assert_says(&complaints, "such as 2h");
    }
}

#[test]
fn several_journals_are_judged_as_one_however_they_are_named() {
    let homes = [2, 3].map(|calls| {
        let rig = Rig::new("observe = true\n");
        (0..calls).for_each(|_| rig.exchange(&call(), &[served(50, 1)]));
        rig.stop()
    });
    let [[state, _, file], [_, folder, _]] = homes.each_ref().map(|home| {
        [home.path("state"), home.state_file(""), home.state_file("journal.sqlite")]
            .map(|path| path.display().to_string())
    });
    let desk = Home::new("");
    let pools = &json_of(&desk, &format!("diagnose {state} {folder} {file}"))["pools"];
    assert_eq!((&pools[0]["attempts"], &pools[1]), (&json!(5), &Value::Null));

    let (has_succeeded, _, complaints) = run(&desk, &format!("diagnose {state} absent"));
    assert!(!has_succeeded);
    assert_says(&complaints, "there is no journal at absent");

    let api = Api::start();
    Gateway::start(&mut homes[0].serve(&api.url())).stop();
    assert_says(&run(&desk, &format!("diagnose {state}")).2, "holds several journals");
    assert_eq!(json_of(&desk, &format!("diagnose {state} --upstream {}", api.url()))["pools"], json!([]));
}
