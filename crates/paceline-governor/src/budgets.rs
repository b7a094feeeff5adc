//! The calendar and the prices behind tenants' budgets, and what a caller is told once one is spent.

use http::StatusCode;
use jiff::{Timestamp, ToSpan, civil::Date, tz::Offset};
use paceline_claude::{Models, Service};
use paceline_core::{Cause, Day, Price, Request, Shed, TenantStatus, Usage};

use crate::OwnError;

fn date() -> Date {
    Offset::UTC.to_datetime(Timestamp::now()).date()
}

pub(crate) fn today() -> Day {
    let date = date();
    Day(date.year() as u32 * 10_000 + date.month() as u32 * 100 + date.day() as u32)
}

pub(crate) fn price(models: &Models, request: &Request) -> Price {
    let prompt_tokens = request.prompt.size.total() as u64;
    models
        .price(&request.model, prompt_tokens)
        .unwrap_or_else(|| highest_price(models, request.model.fast, prompt_tokens))
}

fn highest_price(models: &Models, is_fast: bool, prompt_tokens: u64) -> Price {
    models.prices.highest(Service { is_fast, prompt_tokens, ..Service::default() })
}

/// For a reply in which some model has no price.
pub(crate) fn highest_cost(models: &Models, is_fast: bool, usage: &Usage) -> f64 {
    let parts = usage.elsewhere.iter().map(|(_, tokens)| tokens).chain([&usage.tokens]);
    parts.map(|tokens| highest_price(models, is_fast, tokens.prompt()).of(tokens, 0)).sum()
}

/// It says "spend limit", by which clients and other gateways know the API's own error of this kind.
pub(crate) fn spent_error(budget: Shed, tenant: &TenantStatus) -> OwnError {
    let (usd, last_day) = match budget {
        Shed::DailyBudget => (tenant.daily_budget_usd, date()),
        _ => (tenant.monthly_budget_usd, date().last_of_month()),
    };
    let message = format!(
        "tenant {:?} has reached its spend limit: its {}_usd of ${} is spent until {} 00:00 UTC; the call was not sent",
        tenant.name,
        budget.name(),
        usd.unwrap_or_default(),
        last_day.saturating_add(1.day()),
    );
    OwnError { status: StatusCode::TOO_MANY_REQUESTS, ..OwnError::invalid(Cause::SpendCap.name(), &message) }
}
