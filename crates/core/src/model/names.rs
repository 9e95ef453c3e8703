//! Names and identifiers, one type each so that they cannot be mixed up.

use std::{borrow::Borrow, fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Text;

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Text);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<&Text> for $name {
            fn from(text: &Text) -> Self {
                Self(text.clone())
            }
        }

        impl From<&$name> for Text {
            fn from(name: &$name) -> Self {
                name.0.clone()
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    )*};
}

names!(PoolName, ClassName, ClaimName, NodeName, MachineName, Uid, ProviderId);

impl ProviderId {
    /// The form in which provider IDs are compared. Azure's components disagree about the case of
    /// the resource group.
    pub fn normalized(&self) -> Self {
        if self.starts_with("azure://") {
            Self::from(self.to_ascii_lowercase().as_str())
        } else {
            self.clone()
        }
    }
}

/// `namespace/name`, in one shared allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct NamespacedName(Arc<str>);

impl NamespacedName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, "/", name].concat().into())
    }

    /// The name of a workload's replica.
    pub fn indexed(&self, index: u64) -> Self {
        Self(format!("{}-{index}", self.0).into())
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for NamespacedName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((namespace, name)) if is_dns_subdomain(namespace) && is_dns_subdomain(name) => {
                Ok(Self(text.into()))
            }
            _ => Err(format!("{text:?} is not NAMESPACE/NAME, such as default/prod")),
        }
    }
}

pub fn is_dns_subdomain(text: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
    };
    text.len() <= 253 && text.split('.').all(is_label)
}

/// How long a name may be, and how many of its characters are random.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NameForm {
    DnsLabel,
    /// CAPZ would cut a longer name down to five distinct characters, and take over any VM whose
    /// name has the same five.
    WindowsHost,
}

fn generate_name(prefix: &str, mut entropy: u64, form: NameForm) -> String {
    // The alphabet has no vowels, so that no suffix spells a word.
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    let (max_prefix_length, suffix_length) = match form {
        NameForm::DnsLabel => (57, 5),
        NameForm::WindowsHost => (5, 9),
    };
    let sanitize = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
    let prefix: String = prefix.chars().map(sanitize).take(max_prefix_length).collect();
    let mut name = format!("{}-", prefix.trim_matches('-'));
    for _ in 0..suffix_length {
        name.push(ALPHABET[(entropy % ALPHABET.len() as u64) as usize] as char);
        entropy /= ALPHABET.len() as u64;
    }
    name
}

/// A DNS label that starts with `prefix` and ends in five characters drawn from `entropy`.
pub fn suffixed(prefix: &str, entropy: u64) -> String {
    generate_name(prefix, entropy, NameForm::DnsLabel)
}

/// The name of a NodeClaim's Machine. It is the same every time, so that a launch that is repeated
/// after a crash finds the objects that it has already created.
pub fn machine_name(cluster: &str, pool: &str, claim: &Uid, form: NameForm) -> MachineName {
    generate_name(&format!("{cluster}-{pool}"), digest(claim.as_bytes()), form).as_str().into()
}

/// A hash that is the same in every release.
pub fn digest(bytes: &[u8]) -> u64 {
    Sha256::digest(bytes).iter().take(8).fold(0, |digest, byte| digest << 8 | u64::from(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn suffixed_names_are_dns_labels() {
        for prefix in ["pool", "a.b.c", &"long-".repeat(40)] {
            let name = suffixed(prefix, u64::MAX);
            assert!(name.len() <= 63 && !name.contains('.') && is_dns_subdomain(&name), "{name}");
        }
        assert_ne!(suffixed("pool", 1), suffixed("pool", 2));
    }

    #[test]
    fn only_azure_provider_ids_ignore_case() {
        let same =
            |a: &str, b: &str| ProviderId::from(a).normalized() == ProviderId::from(b).normalized();
        assert!(same("azure:///resourceGroups/Prod/vm", "azure:///resourcegroups/prod/vm"));
        assert!(!same("aws:///i-A", "aws:///i-a"));
    }
}
