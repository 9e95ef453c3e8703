//! What Kubernetes adds to CEL for device selectors: the variable `device`, quantities and versions.

use std::{any::Any, cmp::Ordering, collections::BTreeMap};

use cel::{
    DeclarationError, Env, ExecutionError, add_member_overload, add_overload,
    common::{
        traits::{Container, Indexer},
        types::{CelBool, CelDouble, CelInt, CelString, Kind, Type},
        value::{CowVal, StaticVal, Val},
    },
};

use super::{DeviceModel, differs_by_node};
use crate::{
    api::devices::{Attribute, Attributes},
    model::{Text, quantity::Amount},
};

/// The name of the "function" that fails when a selector asks about something that is not known.
pub const UNSEEN: &str = "unseen";

type Outcome<T> = Result<T, ExecutionError>;

macro_rules! cel_type {
    ($type:ident, $name:literal $(, $method:item)*) => {
        impl Val for $type {
            fn get_type(&self) -> &Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static Type {
                static TYPE: Type = Type::simple_type(Kind::Opaque, $name);
                &TYPE
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn Any> {
                Some(self)
            }

            $($method)*
        }

        impl StaticVal for $type {}
    };
}

#[derive(Clone, Debug)]
struct Quantity(Amount);

cel_type!(
    Quantity,
    "kubernetes.Quantity",
    fn equals(&self, other: &dyn Val) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| self.compare(other).is_eq())
    }
);

#[derive(Clone, Debug)]
struct Semver(semver::Version);

cel_type!(
    Semver,
    "kubernetes.Semver",
    fn equals(&self, other: &dyn Val) -> bool {
        other.downcast_ref::<Self>().is_some_and(|other| self.compare(other).is_eq())
    }
);

impl Quantity {
    fn compare(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl Semver {
    fn compare(&self, other: &Self) -> Ordering {
        self.0.cmp_precedence(&other.0)
    }
}

/// What reading a name that is not listed gives.
#[derive(Clone, Copy, Debug)]
enum Missing {
    NoSuchKey,
    Unseen,
    /// The name is unseen if it is one of those that differ from node to node.
    UnseenIfOwn,
}

/// `device`, its attributes or capacities by domain, or those of one domain.
#[derive(Clone, Debug)]
pub struct Fields {
    values: BTreeMap<Text, Box<dyn Val>>,
    missing: Missing,
    /// Whether the keys are domains. One that is not listed is then empty, and no error.
    has_domains: bool,
}

cel_type!(
    Fields,
    "kubernetes.DRADevice",
    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    },
    fn as_container(&self) -> Option<&dyn Container> {
        Some(self)
    }
);

fn text_of(key: &dyn Val) -> Outcome<Text> {
    let text = key.downcast_ref::<CelString>().map(|text| text.inner().into());
    text.ok_or_else(|| ExecutionError::function_error("device", "its keys are strings"))
}

impl Fields {
    /// Without `own`, the attributes that differ from node to node are unseen.
    pub fn of_device(model: &DeviceModel, own: Option<&Attributes>) -> Self {
        let missing = match own {
            _ if model.is_partly_known => Missing::Unseen,
            None => Missing::UnseenIfOwn,
            Some(_) => Missing::NoSuchKey,
        };
        let attributes = model.attributes.iter().chain(own.into_iter().flatten());
        let attributes = attributes.filter_map(|(name, value)| Some((name, value_of(value)?)));
        let capacity = (model.capacity.iter())
            .map(|(name, amount)| (name, Box::new(Quantity(*amount)) as Box<dyn Val>));
        let values: [(Text, Box<dyn Val>); 3] = [
            ("driver".into(), Box::new(CelString::from(model.driver.to_string()))),
            ("attributes".into(), Box::new(Self::by_domain(attributes, missing))),
            ("capacity".into(), Box::new(Self::by_domain(capacity, missing))),
        ];
        Self { values: values.into(), ..Self::empty(Missing::NoSuchKey) }
    }

    fn empty(missing: Missing) -> Self {
        Self { values: BTreeMap::new(), missing, has_domains: false }
    }

    fn by_domain<'a>(
        all: impl Iterator<Item = (&'a Text, Box<dyn Val>)>,
        missing: Missing,
    ) -> Self {
        let mut domains = BTreeMap::new();
        for (qualified, value) in all {
            let (domain, name) = qualified.split_once('/').unwrap_or_default();
            let fields = domains.entry(Text::from(domain)).or_insert_with(|| Self::empty(missing));
            fields.values.insert(name.into(), value);
        }
        let values = domains.into_iter().map(|(name, it)| (name, Box::new(it) as Box<dyn Val>));
        Self { values: values.collect(), missing, has_domains: true }
    }

    fn check_seen(&self, name: &str) -> Outcome<()> {
        let is_unseen = match self.missing {
            Missing::NoSuchKey => false,
            Missing::Unseen => true,
            Missing::UnseenIfOwn => self.has_domains || differs_by_node(&format!("/{name}")),
        };
        if is_unseen { Err(ExecutionError::function_error(UNSEEN, name)) } else { Ok(()) }
    }
}

impl Indexer for Fields {
    fn get<'b, 'v>(&'b self, key: &dyn Val) -> Outcome<CowVal<'b, 'v>>
    where
        Self: 'v,
    {
        let name = text_of(key)?;
        if let Some(value) = self.values.get(&name) {
            return Ok(CowVal::Borrowed(&**value));
        }
        if self.has_domains {
            return Ok(CowVal::owned(Self::empty(self.missing)));
        }
        self.check_seen(&name)?;
        Err(ExecutionError::no_such_key(&name))
    }

    fn steal<'v>(self: Box<Self>, key: &dyn Val) -> Outcome<Box<dyn Val + 'v>>
    where
        Self: 'v,
    {
        self.get(key).map(CowVal::into_owned)
    }
}

impl Container for Fields {
    fn contains(&self, key: &dyn Val) -> Outcome<bool> {
        let name = text_of(key)?;
        if self.values.contains_key(&name) {
            return Ok(true);
        }
        self.check_seen(&name).map(|()| false)
    }
}

fn value_of(attribute: &Attribute) -> Option<Box<dyn Val>> {
    Some(match attribute {
        Attribute { int: Some(value), .. } => Box::new(CelInt::from(*value)),
        Attribute { bool: Some(value), .. } => Box::new(CelBool::from(*value)),
        Attribute { string: Some(value), .. } => Box::new(CelString::from(value.to_string())),
        Attribute { version, .. } => Box::new(Semver(version.as_ref()?.parse().ok()?)),
    })
}

fn quantity(text: &CelString) -> Outcome<Quantity> {
    let amount = text.inner().parse();
    amount.map(Quantity).map_err(|error| ExecutionError::function_error("quantity", error))
}

fn semver(text: &CelString) -> Outcome<Semver> {
    let version = text.inner().parse();
    version.map(Semver).map_err(|error| ExecutionError::function_error("semver", error))
}

/// Normalizing drops a leading `v` and leading zeros, and adds a missing minor or patch number.
fn normalized_semver(text: &CelString, normalizes: &CelBool) -> Outcome<Semver> {
    if !normalizes.inner() {
        return semver(text);
    }
    let text = text.inner().trim_start_matches('v');
    let (numbers, rest) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let plain = |part: &str| part.parse::<u64>().map_or(part.into(), |it| it.to_string());
    let mut parts: Vec<_> = numbers.split('.').map(plain).collect();
    parts.resize(parts.len().max(3), "0".into());
    semver(&CelString::from(parts.join(".") + rest))
}

fn as_integer(value: &Quantity) -> Outcome<CelInt> {
    if value.0.0 % 1000 != 0 {
        return Err(ExecutionError::function_error("asInteger", "it is no whole number"));
    }
    Ok(value.0.whole_units().into())
}

/// Declares a method by its CEL name, its arguments and its body.
macro_rules! method {
    ($env:ident, $name:literal, |$($argument:ident: $type:ty),+| -> $result:ty $body:block) => {{
        fn call($($argument: &$type),+) -> $result {
            $body.into()
        }
        add_member_overload!($env, fn call: ($($type),+) -> $result, name = $name)?;
    }};
}

macro_rules! comparisons {
    ($env:ident, $type:ty) => {
        method!($env, "compareTo", |a: $type, b: $type| -> CelInt { a.compare(b) as i64 });
        method!($env, "isGreaterThan", |a: $type, b: $type| -> CelBool { a.compare(b).is_gt() });
        method!($env, "isLessThan", |a: $type, b: $type| -> CelBool { a.compare(b).is_lt() });
    };
}

pub fn quantities(env: &mut Env) -> Result<(), DeclarationError> {
    fn is_quantity(text: &CelString) -> CelBool {
        quantity(text).is_ok().into()
    }
    add_overload!(env, fn quantity: (CelString) -> Result<Quantity>)?;
    add_overload!(env, fn is_quantity: (CelString) -> CelBool)?;
    add_member_overload!(env, fn as_integer: (Quantity) -> Result<CelInt>)?;
    comparisons!(env, Quantity);
    method!(env, "sign", |a: Quantity| -> CelInt { a.0.0.signum() });
    method!(env, "isInteger", |a: Quantity| -> CelBool { as_integer(a).is_ok() });
    method!(env, "asApproximateFloat", |a: Quantity| -> CelDouble { a.0.in_units() });
    method!(env, "add", |a: Quantity, b: Quantity| -> Quantity { Quantity(a.0.plus(b.0)) });
    method!(env, "sub", |a: Quantity, b: Quantity| -> Quantity { Quantity(a.0.minus(b.0)) });
    method!(env, "add", |a: Quantity, b: CelInt| -> Quantity {
        Quantity(a.0.plus(Amount::units(*b.inner())))
    });
    method!(env, "sub", |a: Quantity, b: CelInt| -> Quantity {
        Quantity(a.0.minus(Amount::units(*b.inner())))
    });
    Ok(())
}

pub fn versions(env: &mut Env) -> Result<(), DeclarationError> {
    fn is_semver(text: &CelString) -> CelBool {
        semver(text).is_ok().into()
    }
    fn is_normalized_semver(text: &CelString, normalizes: &CelBool) -> CelBool {
        normalized_semver(text, normalizes).is_ok().into()
    }
    add_overload!(env, fn semver: (CelString) -> Result<Semver>)?;
    add_overload!(env, fn normalized_semver: (CelString, CelBool) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn is_semver: (CelString) -> CelBool)?;
    add_overload!(env, fn is_normalized_semver: (CelString, CelBool) -> CelBool, name = "isSemver")?;
    comparisons!(env, Semver);
    method!(env, "major", |a: Semver| -> CelInt { a.0.major.cast_signed() });
    method!(env, "minor", |a: Semver| -> CelInt { a.0.minor.cast_signed() });
    method!(env, "patch", |a: Semver| -> CelInt { a.0.patch.cast_signed() });
    Ok(())
}
