//! OpenTelemetry spans: one for each call, with one inside it for each wait and each attempt. None holds a prompt,
//! a reply, a key or the words of an error.

mod collector;

use std::{
    env,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result, ensure};
use collector::Collector;
use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider},
};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{SdkTracer, SdkTracerProvider},
};
use paceline_core::{Fate, Record};
use paceline_governor::Call;

use crate::proxy::Rules;

/// For the last spans to be sent, when the gateway stops.
const CLOSE_WITHIN: Duration = Duration::from_secs(3);

pub struct Telemetry {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_lowercase()).filter(|value| !value.is_empty())
}

impl Telemetry {
    /// `None` unless the standard variables ask for spans.
    pub fn from_environment() -> Result<Option<Self>> {
        let setting = |name| {
            variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
                .or(variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let is_wanted = variable("OTEL_TRACES_EXPORTER")
            .map_or(setting("ENDPOINT").is_some(), |names| names.contains("otlp"));
        if !is_wanted || variable("OTEL_SDK_DISABLED").is_some_and(|value| value == "true") {
            return Ok(None);
        }
        // The variables may be meant for other programs too, so they are no reason to stop.
        if setting("PROTOCOL").is_some_and(|protocol| protocol == "grpc") {
            tracing::warn!(
                "no spans are sent, since gRPC is not supported; set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf and use port 4318"
            );
            return Ok(None);
        }
        ensure!(
            setting("ENDPOINT").is_none_or(|url| url.starts_with("http://") || url.starts_with("https://")),
            "OTEL_EXPORTER_OTLP_ENDPOINT must be an http or https URL, such as http://127.0.0.1:4318"
        );
        let is_json = setting("PROTOCOL").is_some_and(|protocol| protocol == "http/json");
        let protocol = if is_json { Protocol::HttpJson } else { Protocol::HttpBinary };
        let exporter = SpanExporter::builder()
            .with_http()
            .with_protocol(protocol)
            .with_http_client(Collector::new())
            .build();
        let mut resource = Resource::builder();
        if variable("OTEL_SERVICE_NAME").is_none()
            && variable("OTEL_RESOURCE_ATTRIBUTES").is_none_or(|all| !all.contains("service.name"))
        {
            resource = resource.with_service_name("paceline");
        }
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.context("the OTEL_EXPORTER_OTLP variables cannot be used")?)
            .with_resource(resource.build())
            .build();
        Ok(Some(Self { tracer: provider.tracer("paceline"), provider }))
    }

    /// The call's span ends when the call drops what it is given here.
    pub fn follow(&self, call: &mut Call, headers: &HeaderMap, rules: Arc<Rules>) {
        let request = call.request();
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", "chat"),
            KeyValue::new("gen_ai.provider.name", "anthropic"),
            KeyValue::new("gen_ai.request.model", request.model.name.clone()),
            KeyValue::new("gen_ai.request.stream", request.streamed),
        ];
        attributes.extend(
            request.max_tokens.map(|tokens| KeyValue::new("gen_ai.request.max_tokens", tokens as i64)),
        );
        let parent = TraceContextPropagator::new().extract(&HeaderExtractor(headers));
        let span = SpanBuilder::from_name(format!("chat {}", request.model.name))
            .with_kind(SpanKind::Server)
            .with_attributes(attributes)
            .start_with_context(&self.tracer, &parent);
        if !span.is_recording() {
            return;
        }
        let trace = CallTrace {
            tracer: self.tracer.clone(),
            context: parent.with_span(span),
            last: Default::default(),
        };
        call.on_record(move |record| {
            let mut record = record.clone();
            rules.name_tenant(&mut record);
            trace.add(record);
        });
    }

    pub async fn close(&self) {
        let provider = self.provider.clone();
        _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(CLOSE_WITHIN)).await;
    }
}

struct CallTrace {
    tracer: SdkTracer,
    context: Context,
    last: std::sync::Mutex<Option<Record>>,
}

impl CallTrace {
    fn add(&self, record: Record) {
        let Record { attempt, details, .. } = &record;
        let ended = SystemTime::now();
        let sent = ended - attempt.duration;
        let mut queue = self.child("queue", SpanKind::Internal, sent - attempt.queued);
        queue.set_attributes(
            attempt.waited_for.map(|cause| KeyValue::new("paceline.waited_for", cause.name())),
        );
        queue.end_with_timestamp(sent);
        if attempt.number > 0 {
            let mut span = self.child("attempt", SpanKind::Client, sent);
            span.set_attribute(KeyValue::new("paceline.attempt", i64::from(attempt.number)));
            span.set_attributes(
                details.request_id.clone().map(|id| KeyValue::new("paceline.request_id", id)),
            );
            span.set_attributes(
                attempt
                    .first_token
                    .map(|delay| KeyValue::new("gen_ai.response.time_to_first_chunk", delay.as_secs_f64())),
            );
            let (status, attributes) = outcome(&record);
            span.set_attributes(attributes);
            span.set_status(status);
            span.end_with_timestamp(ended);
        }
        _ = self.last.lock().map(|mut last| last.replace(record));
    }

    fn child(&self, name: &'static str, kind: SpanKind, start: SystemTime) -> impl Span {
        SpanBuilder::from_name(name)
            .with_kind(kind)
            .with_start_time(start)
            .start_with_context(&self.tracer, &self.context)
    }
}

impl Drop for CallTrace {
    fn drop(&mut self) {
        let span = self.context.span();
        if let Ok(Some(record)) = self.last.get_mut() {
            let (status, attributes) = outcome(record);
            span.set_status(status);
            span.set_attributes(attributes.into_iter().chain(spending(record)));
        }
        span.end();
    }
}

fn outcome(Record { attempt, details, .. }: &Record) -> (Status, Vec<KeyValue>) {
    let error = match attempt.fate {
        Fate::Finished => None,
        Fate::Rejected => Some("rejected"),
        Fate::Abandoned => Some("abandoned"),
        Fate::Failed(cause) => Some(cause.name()),
        Fate::TurnedAway(reason) => Some(reason.name()),
    };
    let code = details.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status)));
    let attributes = code.into_iter().chain(error.map(|kind| KeyValue::new("error.type", kind)));
    (error.map_or(Status::Unset, Status::error), attributes.collect())
}

fn spending(Record { attempt, details, .. }: &Record) -> Vec<KeyValue> {
    let mut attributes = vec![KeyValue::new("paceline.priority", attempt.priority.name())];
    attributes.extend(details.tenant.clone().map(|tenant| KeyValue::new("paceline.tenant", tenant)));
    attributes.extend(details.cost_usd.map(|cost| KeyValue::new("paceline.cost_usd", cost)));
    if let Some(tokens) = attempt.tokens {
        let counts = [
            // The conventions count cached tokens as input too.
            ("gen_ai.usage.input_tokens", tokens.prompt()),
            ("gen_ai.usage.cache_creation.input_tokens", tokens.cache_write),
            ("gen_ai.usage.cache_read.input_tokens", tokens.cache_read),
            ("gen_ai.usage.output_tokens", tokens.output),
        ];
        attributes.extend(counts.map(|(name, count)| KeyValue::new(name, count as i64)));
    }
    attributes
}
