//! The server's own counters, and the Prometheus text of these and the pool's.

use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};
use tonic::Code;

const DURATION_BUCKETS_SECONDS: [f64; 15] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0,
];

pub(in crate::daemon) struct Metrics {
    registry: Registry,
    pub grpc: Traffic,
    streams: IntGauge,
    pub refused_connections: IntCounter,
    pub failed_handshakes: IntCounter,
    pub audit_lost_lines: IntCounter,
    #[cfg(feature = "s3")]
    pub s3: S3Metrics,
}

#[cfg(feature = "s3")]
pub(in crate::daemon) struct S3Metrics {
    pub ignored_headers: IntCounter,
    pub ignored_parameters: IntCounter,
    pub traffic: Traffic,
}

/// The requests and the connections of one protocol.
pub(in crate::daemon) struct Traffic {
    requests: IntCounterVec,
    durations: HistogramVec,
    connections: IntGauge,
}

pub(in crate::daemon) struct ConnectionRecord(IntGauge);

pub(super) fn registry() -> Registry {
    Registry::new_custom(Some("chunkserver".into()), None).expect("the prefix is valid")
}

pub(super) fn register<M>(registry: &Registry, metric: prometheus::Result<M>) -> M
where
    M: Collector + Clone + 'static,
{
    let metric = metric.expect("the names are valid");
    (registry.register(Box::new(metric.clone()))).expect("the names are distinct");
    metric
}

fn gauge(registry: &Registry, name: &str, help: &str) -> IntGauge {
    register(registry, IntGauge::new(name, help))
}

fn counters(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(registry, IntCounterVec::new(Opts::new(name, help), labels))
}

fn histograms(registry: &Registry, name: &str, help: &str, label: &str) -> HistogramVec {
    let options = HistogramOpts::new(name, help).buckets(DURATION_BUCKETS_SECONDS.into());
    register(registry, HistogramVec::new(options, &[label]))
}

impl Metrics {
    pub fn new() -> Self {
        let registry = registry();
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let help = "Calls that have ended.";
        let requests = counters(&registry, "grpc_requests_total", help, &["method", "code"]);
        let help = "The time of calls, waits for the client included.";
        let durations = histograms(&registry, "grpc_request_duration_seconds", help, "method");
        Self {
            grpc: Traffic {
                requests,
                durations,
                connections: gauge(&registry, "grpc_connections", "Open gRPC connections."),
            },
            streams: gauge(&registry, "grpc_streams", "Calls in progress."),
            refused_connections: counter(
                "refused_connections_total",
                "Connections that were closed because there were too many.",
            ),
            failed_handshakes: counter(
                "failed_handshakes_total",
                "TLS handshakes that failed, such as for an unknown certificate.",
            ),
            audit_lost_lines: counter(
                "audit_lost_lines_total",
                "Lines that the audit log lacks, because its file did not take them in time.",
            ),
            #[cfg(feature = "s3")]
            s3: S3Metrics::new(&registry),
            registry,
        }
    }

    pub fn begin_call(&self) {
        self.streams.inc();
    }

    pub fn end_call(&self, method: &str, code: Code, time: Duration) {
        self.streams.dec();
        self.grpc.count(method, &format!("{code:?}"), time);
    }

    pub(super) fn render(&self, others: Registry) -> String {
        let mut families = others.gather();
        families.extend(self.registry.gather());
        (TextEncoder::new().encode_to_string(&families)).expect("no gathered family is empty")
    }
}

#[cfg(feature = "s3")]
impl S3Metrics {
    fn new(registry: &Registry) -> Self {
        let help = "S3 requests that have been answered.";
        let labels = ["operation", "status"];
        let requests = counters(registry, "s3_requests_total", help, &labels);
        let help = "The time until the reply to an S3 request began.";
        let durations = histograms(registry, "s3_request_duration_seconds", help, "operation");
        let help = "Unknown headers and parameters of S3 requests that were ignored.";
        let ignored = counters(registry, "s3_ignored_total", help, &["kind"]);
        // The alert on failures has a series from the start.
        requests.with_label_values(&["Unknown", "500"]);
        Self {
            ignored_headers: ignored.with_label_values(&["header"]),
            ignored_parameters: ignored.with_label_values(&["parameter"]),
            traffic: Traffic {
                requests,
                durations,
                connections: gauge(registry, "s3_connections", "Open S3 connections."),
            },
        }
    }
}

impl Traffic {
    pub fn count(&self, operation: &str, status: &str, time: Duration) {
        self.requests.with_label_values(&[operation, status]).inc();
        (self.durations.with_label_values(&[operation])).observe(time.as_secs_f64());
    }

    pub fn count_connection(&self) -> ConnectionRecord {
        self.connections.inc();
        ConnectionRecord(self.connections.clone())
    }
}

impl Drop for ConnectionRecord {
    fn drop(&mut self) {
        self.0.dec();
    }
}
