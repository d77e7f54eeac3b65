//! Tests of the benchmarks themselves.

mod generator;
mod output;
mod raw;
