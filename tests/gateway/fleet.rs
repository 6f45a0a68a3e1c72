//! Models and backends that come and go.
