use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Submit { key: u64, input: u64, prefix: Option<u64>, priority: Priority },
    Pass(f64),
    Head(Head),
    Refuse(Head, Refusal),
    Finish(Tokens),
    Cancel(usize),
}

fn figure() -> impl Strategy<Value = u64> {
    prop_oneof![0..3u64, 100..100_000u64, Just(1_000_000_000_000)]
}

fn any_head() -> impl Strategy<Value = Head> {
    use prop::option::of;
    let reading = (of(figure().prop_map(|limit| limit.max(100))), of(figure()), of(-7_200.0..900.0))
        .prop_map(|(limit, remaining, full_in)| Reading {
            limit,
            remaining: remaining.map(|left| left.min(limit.unwrap_or(left))),
            full_in,
        });
    (of(0..2u64), of(0..2u64), prop::array::uniform4(reading)).prop_map(
        |(organization, workspace, readings)| Head {
            organization: organization.map(|id| Digest(id + 10)),
            workspace: workspace.map(Digest),
            readings,
            subscription: false,
        },
    )
}

fn any_step() -> impl Strategy<Value = Step> {
    use Cause::*;
    use prop::option::of;
    let causes = vec![
        Requests,
        InputTokens,
        OutputTokens,
        Workspace,
        Ramp,
        Concurrency,
        Overloaded,
        Unknown,
        Interrupted,
        SpendCap,
    ];
    let refusal = (
        select(causes),
        of(prop_oneof![0.0..5.0, 0.0..1e7]),
        of(figure()),
        of(figure()),
        of(figure()),
        any::<bool>(),
    )
        .prop_map(|(cause, wait, limit, allowance, step, by_clock_minute)| Refusal {
            retry_after: wait.map(seconds),
            limit,
            ramp: RampFigures { allowance, step, by_clock_minute },
            ..cause.into()
        });
    let amount = || prop_oneof![figure(), Just(u64::MAX)];
    prop_oneof![
        3 => (0..3u64, 0..50_000u64, of(0..2u64), select(Priority::ALL.to_vec()))
            .prop_map(|(key, input, prefix, priority)| Step::Submit { key, input, prefix, priority }),
        2 => (0.0..30.0).prop_map(Step::Pass),
        1 => any_head().prop_map(Step::Head),
        1 => (any_head(), refusal).prop_map(|(head, refusal)| Step::Refuse(head, refusal)),
        1 => (amount(), amount(), amount()).prop_map(|(input, cache_write, output)| Step::Finish(Tokens { input, cache_write, output, cache_read: 0 })),
        1 => any::<usize>().prop_map(Step::Cancel),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, ..ProptestConfig::default() })]

    #[test]
    fn whatever_the_api_says_every_call_is_answered_in_time_and_the_pool_recovers(
        steps in prop::collection::vec(any_step(), 1..80),
    ) {
        // Two of the keys are one tenant's, and calls go to two pools.
        let per_minute = [None, 100_000.try_into().ok(), None];
        let limits = TenantLimits { max_in_flight: 2.try_into().ok(), per_minute, ..TenantLimits::default() };
        let mut rig = Rig::with(Policy { max_in_flight: Some(4), ..tenants::policy(limits) });
        let (mut waiting, mut flying) = (Vec::new(), Vec::new());
        for step in steps {
            match (step, flying.last().copied()) {
                (Step::Submit { key, input, prefix, priority }, _) => {
                    let mut request = request(input);
                    let (size, breakpoint) = (request.prompt.size, Some(seconds(300.0)));
                    request.prompt.prefixes.extend(prefix.map(|id| Prefix { digest: Digest(id), size, breakpoint, in_lookback: true }));
                    request.model.pool = ["sonnet", "opus"][input as usize % 2].into();
                    let account = (key > 0).then_some(tenants::TEAM);
                    waiting.push(rig.submit(Caller { key: Digest(key), account, priority, ..Caller::default() }, request));
                }
                (Step::Pass(seconds), _) => rig.pass(seconds),
                (Step::Head(head), Some(id)) => rig.act(|pacer, now| pacer.on_head(now, id, &head, true)),
                (Step::Refuse(head, refusal), Some(id)) => {
                    waiting.extend(flying.pop());
                    rig.refuse(id, &head, &refusal);
                }
                (Step::Finish(tokens), Some(_)) => rig.end(flying.remove(0), tokens),
                (Step::Cancel(index), _) if !waiting.is_empty() => rig.cancel(waiting.remove(index % waiting.len())),
                _ => {}
            }
            waiting.retain(|id| match rig.verdicts.remove(id) {
                Some((_, verdict)) => {
                    flying.extend(matches!(verdict, Verdict::Send { .. }).then_some(*id));
                    false
                }
                None => true,
            });
            prop_assert_eq!(rig.pacer.waiting_calls(), waiting.len());
        }
        rig.pass(600.01);
        prop_assert!(waiting.iter().all(|id| rig.verdicts.contains_key(id)));
        waiting.into_iter().chain(flying).for_each(|id| rig.cancel(id));

        // The deepest debt that is believed takes a quarter of an hour to repay.
        rig.pass(1_800.0);
        prop_assert_eq!(rig.pacer.next_wake(), None);
        for key in 0..3 {
            let id = rig.submit(Caller { key: Digest(key), ..Caller::default() }, request(1));
            rig.leaves(id);
            rig.cancel(id);
            rig.pass(1_800.0);
        }
    }
}
