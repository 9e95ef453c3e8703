//! Checks that the Secrets that a bootstrap template reads exist.

use super::{
    NotReady, azure, bootstrap,
    cluster::Cluster,
    inventory::{Document, Presence, ReadFrom},
    sources::Sources,
};
use crate::model::Text;

/// Fails if bootstrap would wait for a Secret for ever. Only the Secret with `azure.json` has a
/// substitute, so that one is returned with its presence.
pub fn check_secrets(
    sources: &Sources,
    cluster: Cluster,
    template: &Document,
) -> Result<Option<(Text, Presence)>, NotReady> {
    let inventory = cluster.inventory;
    let mut cloud_config = None;
    for name in bootstrap::secrets(template.template_spec()) {
        let is_cloud_config = name.ends_with(azure::CLOUD_CONFIG_SUFFIX);
        let presence = match (inventory.secrets.get(&name), inventory.origin) {
            (Some(presence), _) => presence.clone(),
            (None, ReadFrom::Server) => Presence::Unknown("it has not been looked up yet".into()),
            // CAPZ writes this Secret only for the templates of a MachineDeployment.
            (None, ReadFrom::Files) if is_cloud_config && sources.deployment.is_none() => {
                Presence::Absent
            }
            (None, ReadFrom::Files) => Presence::Present,
        };
        let secret =
            format!("Secret {}/{name}, which {} reads,", inventory.namespace, template.title());
        if is_cloud_config {
            if let Presence::Unknown(why) = &presence {
                let message = format!("{secret} cannot be checked: {why}");
                return Err(NotReady::new(NotReady::SECRET_UNREADABLE, message));
            }
            cloud_config = Some((name, presence));
        } else if presence == Presence::Absent {
            let message = format!("{secret} does not exist; create it");
            return Err(NotReady::new("SecretNotFound", message));
        }
    }
    Ok(cloud_config)
}
