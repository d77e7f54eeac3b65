//! Listing chunks.

use tokio_postgres::Row;
use tokio_postgres::types::ToSql;

use super::connection::Statement;
use super::rows::{bounds, chunk_info};
use super::session::Postgres;
use crate::api::Namespace;
use crate::meta::Listing;
use crate::{ListOptions, Page, Result};

const LIST: &str = "
    select key, version, length, crc32c, modified, attributes from chunks
    where key >= $1 and key < $2 order by key limit $3";

/// Each step is one search of the index, which passes over all keys of a common prefix.
const LIST_DELIMITED: &str = r"
    with recursive walk (key, next, count) as (
        select null::bytea, $1::bytea, 0::bigint
        union all
        select found.key,
            case when at = 0 then found.key || '\x00'::bytea
                else substring(found.key for $4 + at + length($5::bytea) - 1) || '\xff'::bytea end,
            count + 1
        from walk,
            lateral (select key from chunks where key >= next and key < $2 order by key limit 1) found,
            lateral (select position($5::bytea in substring(found.key from $4::integer + 1)) as at) delimiter
        where count < $3
    )
    select key, version, length, crc32c, modified, attributes from walk join chunks using (key) order by count";

const LIST_LOST: &str = "
    select distinct on (key) key, version, length, crc32c, modified, attributes
    from repairs join uses using (blob) join chunks using (key)
    where spare < 0 and key >= $1 and key < $2 order by key limit $3";

/// A statement that gives one row more than the page takes, and its parameters.
fn query(
    namespace: Namespace,
    options: &ListOptions,
) -> (&'static str, Vec<Box<dyn ToSql + Send + Sync>>) {
    let range = Listing::new(namespace, options).range();
    let (start, end) = bounds(&range);
    let limit = options.limit as i64 + 1;
    let mut params: Vec<Box<dyn ToSql + Send + Sync>> = vec![
        Box::new(start.to_vec()),
        Box::new(end.to_vec()),
        Box::new(limit),
    ];
    let sql = match (options.lost_only, options.delimiter.as_bytes()) {
        (true, _) => LIST_LOST,
        (false, []) => LIST,
        (false, delimiter) => {
            params.push(Box::new(options.prefix.len() as i32));
            params.push(Box::new(delimiter.to_vec()));
            LIST_DELIMITED
        }
    };
    (sql, params)
}

fn page(namespace: Namespace, options: &ListOptions, rows: &[Row]) -> Result<Page> {
    let mut listing = Listing::new(namespace, options);
    for row in rows.iter().take(options.limit) {
        let chunk = chunk_info(row)?;
        listing.offer(&chunk.key.clone(), || chunk);
    }
    listing.page.truncated = rows.len() > options.limit;
    Ok(listing.page)
}

pub async fn list(
    catalog: &Postgres,
    namespace: Namespace,
    listings: &[ListOptions],
) -> Result<Vec<Page>> {
    let queries = Vec::from_iter(listings.iter().map(|options| query(namespace, options)));
    let params = Vec::from_iter(queries.iter().map(|(_, params)| {
        Vec::from_iter(params.iter().map(|param| &**param as &(dyn ToSql + Sync)))
    }));
    let are_several = listings.len() > 1;
    let mut statements =
        vec![Statement::new("begin isolation level repeatable read", &[]).only_if(are_several)];
    statements.extend(
        queries
            .iter()
            .zip(&params)
            .map(|((sql, _), params)| Statement::new(sql, params)),
    );
    statements.push(Statement::new("rollback", &[]).only_if(are_several));
    let mut session = catalog.session().await?;
    let answers = session.connection().pipeline(&statements).await?;
    session.confirm().await?;
    let pages = listings.iter().zip(&answers[1..]);
    pages
        .map(|(options, rows)| page(namespace, options, rows))
        .collect()
}
