//! The ledger by itself.

use std::sync::Arc;

use freshet_ledger::{Checkpoint, Home, Ledger, NewHours, Refused};
use freshet_model::batch::SourceRange;
use freshet_model::env::{Env, SystemEnv, made_at};
use freshet_model::position::Position;

use crate::support::Sandbox;

async fn try_open(sandbox: &Sandbox) -> anyhow::Result<Ledger> {
    let home = Home { root: "file:///data".into(), catalog: String::new() };
    Ledger::open(&sandbox.config().ledger_address(&sandbox.path(""))?, &home, Arc::new(SystemEnv)).await
}

async fn open(sandbox: &Sandbox) -> Ledger {
    try_open(sandbox).await.unwrap()
}

fn range(shard: &str, after: impl Into<Position>, last: impl Into<Position>) -> SourceRange {
    SourceRange { shard: shard.into(), after: after.into(), last: last.into() }
}

fn checkpoint(ranges: Vec<SourceRange>) -> Checkpoint {
    Checkpoint { segment: SystemEnv.new_id(), writer: SystemEnv.new_id(), ranges, ..Checkpoint::default() }
}

#[tokio::test]
async fn ranges_may_touch_or_leave_gaps_but_never_overlap() {
    let sandbox = Sandbox::new();
    let (ledger, other_process) = (open(&sandbox).await, open(&sandbox).await);
    assert_eq!(ledger.commit(&checkpoint(vec![range("a", 10, 20), range("a", 300, 400)])).await.unwrap(), 1);
    for (after, last) in [(10, 20), (19, 30), (0, 11), (12, 13), (0, 500)] {
        let refused = other_process
            .commit(&checkpoint(vec![range("0", 0, 1), range("a", after, last)]))
            .await
            .unwrap_err();
        assert_eq!(refused.downcast::<Refused>().unwrap(), Refused::Overlap { shard: "a".into() });
    }
    assert_eq!(ledger.ranges("0").await.unwrap(), []);
    assert_eq!(ledger.ranges("a").await.unwrap(), [range("a", 10, 20), range("a", 300, 400)]);

    assert_eq!(
        other_process.commit(&checkpoint(vec![range("a", 20, 300), range("b", 10, 20)])).await.unwrap(),
        2
    );
    assert_eq!(ledger.ranges("a").await.unwrap(), [range("a", 10, 400)]);
}

#[tokio::test]
async fn positions_may_be_longer_than_any_integer() {
    let sandbox = Sandbox::new();
    let (ledger, position) =
        (open(&sandbox).await, |number: u32| Position(format!("{number:0129}").into_bytes()));
    ledger.commit(&checkpoint(vec![range("a", Position::default(), position(10))])).await.unwrap();
    assert!(
        ledger
            .commit(&checkpoint(vec![range("a", position(9), position(11))]))
            .await
            .unwrap_err()
            .is::<Refused>()
    );
    ledger.commit(&checkpoint(vec![range("a", position(10), position(11))])).await.unwrap();
}

async fn rewrite_hour(ledger: &Ledger, hour: i32) {
    let edit = SystemEnv.new_id();
    ledger.begin_edit(edit, 1, [hour]).await.unwrap();
    ledger.end_edit(edit, 1).await.unwrap();
}

#[tokio::test]
async fn a_marker_that_two_nodes_confirm_hides_no_rewrite_that_comes_between() {
    let sandbox = Sandbox::new();
    let ledger = open(&sandbox).await;
    let due = async || ledger.hours_to_mark(1, 1, 0, 1).await.unwrap();
    ledger.adopt_marker(1, 7, "{}").await.unwrap();
    let seen_by_both = due().await.remove(0);
    ledger.confirm_markers(&[(&seen_by_both, "{}", 1)]).await.unwrap();
    assert!(due().await.is_empty());

    rewrite_hour(&ledger, 7).await;
    ledger.confirm_markers(&[(&seen_by_both, "{}", 1)]).await.unwrap();
    assert_eq!(due().await.len(), 1);
}

#[tokio::test]
async fn a_rewrite_while_an_hours_first_marker_is_drafted_makes_it_due_again() {
    let sandbox = Sandbox::new();
    let ledger = open(&sandbox).await;
    let due = async || ledger.hours_to_mark(1, 1, 8, 1).await.unwrap();
    ledger.add_hours(&[NewHours { table: 1, hours: vec![7], next_hour: 8 }]).await.unwrap();
    let drafted = due().await.remove(0);
    rewrite_hour(&ledger, 7).await;
    assert_eq!(ledger.propose_markers(&[(&drafted, "{}")]).await.unwrap(), [true]);
    ledger.confirm_markers(&[(&drafted, "{}", 1)]).await.unwrap();
    assert_eq!(due().await.len(), 1);
}

#[tokio::test]
async fn an_upload_from_before_the_horizon_is_refused() {
    let sandbox = Sandbox::new();
    let (ledger, paused) = (open(&sandbox).await, checkpoint(vec![range("a", 0, 1)]));
    ledger.raise_horizon(made_at(paused.segment) + 1).await.unwrap();
    assert_eq!(ledger.commit(&paused).await.unwrap_err().downcast::<Refused>().unwrap(), Refused::TooOld);
    assert_eq!((ledger.last_place().await.unwrap(), ledger.ranges("a").await.unwrap()), (0, vec![]));
}

#[tokio::test]
async fn a_later_format_is_refused() {
    let sandbox = Sandbox::new();
    sqlx::query("update ledger set format = format + 1")
        .execute(open(&sandbox).await.database().reader())
        .await
        .unwrap();
    assert!(try_open(&sandbox).await.err().unwrap().to_string().contains("a later version of Freshet"));
}

/// A publisher that saw a later place first would pass over the earlier one for good.
#[tokio::test(flavor = "multi_thread")]
async fn racing_commits_become_visible_in_order_and_claim_each_range_once() {
    let sandbox = Sandbox::new();
    let ledgers = futures::future::join_all((0..8).map(|_| open(&sandbox))).await;
    let work = async |(worker, ledger): (usize, Ledger)| {
        let mut won = 0;
        for step in 0..25 {
            let ranges = vec![
                range(&format!("{}", worker % 4), step, step + 1),
                range(&format!("{}-twin", worker % 4), step, step + 1),
            ];
            match ledger.commit(&checkpoint(ranges)).await {
                Ok(_) => won += 1,
                Err(error) => assert!(error.is::<Refused>(), "{error:#}"),
            }
        }
        won
    };
    let workers: Vec<_> =
        ledgers.iter().cloned().enumerate().map(|worker| tokio::spawn(work(worker))).collect();
    let mut tailed = 0;
    while tailed < 100 && !workers.iter().all(|worker| worker.is_finished()) {
        for row in ledgers[0].segments_after(tailed, 16).await.unwrap() {
            tailed += 1;
            assert_eq!(row.place, tailed);
        }
    }
    assert_eq!(futures::future::try_join_all(workers).await.unwrap().into_iter().sum::<i32>(), 100);
}
