//! The JSON of a policy. `serde_json`'s own value would keep only the last of two fields with one
//! name, and so drop a condition without a word.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

pub(super) enum Json {
    /// Also `true` and `false`, which a policy may write with or without quotes.
    Text(String),
    List(Vec<Json>),
    Object(Fields),
}

pub(super) type Fields = BTreeMap<String, Json>;

impl Json {
    /// In each of these, `place` names the value in an error.
    pub fn into_fields(self, place: &str) -> Result<Fields, String> {
        match self {
            Self::Object(fields) if !fields.is_empty() => Ok(fields),
            _ => Err(format!("{place} must be an object, and not empty")),
        }
    }

    pub fn into_text(self, place: &str) -> Result<String, String> {
        match self {
            Self::Text(text) => Ok(text),
            _ => Err(format!("{place} must be text")),
        }
    }

    /// A single value stands for a list of one.
    pub fn into_list(self, place: &str) -> Result<Vec<Self>, String> {
        match self {
            Self::List(items) if items.is_empty() => Err(format!("{place} is an empty list")),
            Self::List(items) => Ok(items),
            single => Ok(vec![single]),
        }
    }

    /// The values that a request is compared with.
    pub fn into_texts(self, place: &str) -> Result<Vec<String>, String> {
        let items = self.into_list(place)?.into_iter();
        let texts = items.map(|item| match item.into_text(place)? {
            text if text.contains("${") => Err(format!(
                "{text:?} in {place} has a variable; variables are not supported"
            )),
            text => Ok(text),
        });
        texts.collect()
    }
}

/// Fails if a field is left that its reader has not taken out.
pub(super) fn check_all_taken(fields: &Fields) -> Result<(), String> {
    match fields.keys().next() {
        Some(name) => Err(format!("the element {name:?} is not supported")),
        None => Ok(()),
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonVisitor)
    }
}

struct JsonVisitor;

impl<'de> Visitor<'de> for JsonVisitor {
    type Value = Json;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("text, a list or an object")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(Json::Text(value.to_string()))
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(Json::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Json, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }
        Ok(Json::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Json, A::Error> {
        let mut fields = Fields::new();
        while let Some((name, value)) = object.next_entry::<String, Json>()? {
            if fields.contains_key(&name) {
                return Err(A::Error::custom(format!("{name:?} is there twice")));
            }
            fields.insert(name, value);
        }
        Ok(Json::Object(fields))
    }
}
