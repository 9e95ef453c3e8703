//! What a pod's resource claims ask of its node.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use crate::{
    api::{
        devices::{AllocationMode, DeviceClaim, DeviceRequest, ExactRequest},
        kind::Kind,
    },
    devices::{
        Allocator, Alternative, ClaimUsage, DemandedClaim, DeviceCount, DeviceDemand,
        DeviceSelector,
    },
    model::{
        Text,
        intern::Interner,
        keys,
        names::NamespacedName,
        pod::{PodResourceClaim, Shape},
        requirement::Requirements,
    },
    state::{
        devices::ResourceClaimRow,
        index::Index,
        pod::Stage,
        volumes::{UnboundShare, Volumes},
    },
};

/// Kubernetes allocates no more to one claim, and takes no more requests or alternatives.
const MAX_DEVICES: usize = 32;
const MAX_ALTERNATIVES: usize = 8;

/// Whether the claims that the pod has now are the ones to plan for.
#[derive(Clone, Copy, PartialEq)]
pub enum Claimant {
    Itself,
    /// The pod is bound, and will be made again. Or it does not exist yet.
    Successor,
}

#[derive(Clone)]
struct Compiled {
    claim: Arc<DemandedClaim>,
    /// Where the devices can be reached that are no node's own.
    placement: Vec<Vec<Requirements>>,
}

type GeneratedClaims<'a> = FxHashMap<(&'a str, &'a str, &'a str), &'a ResourceClaimRow>;

pub struct DeviceResolver<'a> {
    index: &'a Index,
    selectors: BTreeMap<Text, Result<Arc<DeviceSelector>, String>>,
    compiled: FxHashMap<(*const DeviceClaim, Text), Result<Compiled, String>>,
    extended: FxHashMap<(Text, i64), Arc<DemandedClaim>>,
    demands_by_claims: FxHashMap<Vec<*const DemandedClaim>, Arc<DeviceDemand>>,
    demands: Interner<DeviceDemand>,
    claims: Interner<DemandedClaim>,
    /// By namespace, pod, and name in the pod's spec.
    generated: OnceCell<GeneratedClaims<'a>>,
    /// How many pods name each claim. Finding them takes a pass over all pods.
    users: OnceCell<BTreeMap<NamespacedName, usize>>,
    /// The shared claims whose devices are counted for some pod already.
    counted: BTreeSet<NamespacedName>,
}

impl<'a> DeviceResolver<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self {
            index,
            selectors: BTreeMap::new(),
            compiled: FxHashMap::default(),
            extended: FxHashMap::default(),
            demands_by_claims: FxHashMap::default(),
            demands: Interner::default(),
            claims: Interner::default(),
            generated: OnceCell::new(),
            users: OnceCell::new(),
            counted: BTreeSet::new(),
        }
    }

    /// Whatever ties the pod to some nodes is added to `ties`. The error says why no node would do.
    pub fn resolve(
        &mut self,
        pod: &NamespacedName,
        shape: &Shape,
        claimant: Claimant,
        ties: &mut Option<Box<Volumes>>,
    ) -> Result<Option<Arc<DeviceDemand>>, String> {
        if shape.resource_claims.is_empty() && self.index.devices.classes.is_empty() {
            return Ok(None);
        }
        let mut claims = Vec::new();
        let mut new_ties = Volumes::default();
        for entry in &shape.resource_claims {
            let claim = self.claim(pod, entry, claimant, &mut new_ties);
            claims
                .extend(claim.map_err(|why| format!("its resource claim {}: {why}", entry.name))?);
        }
        for (resource, amount) in shape.requests.iter().filter(|(_, amount)| amount.0 > 0) {
            claims.extend(self.extended_resource(resource, amount.whole_units())?);
        }
        new_ties.placement.retain(|terms| !terms.is_empty());
        if new_ties != Volumes::default() {
            let ties = ties.get_or_insert_default();
            ties.placement.extend(new_ties.placement);
            ties.unbound_shares.extend(new_ties.unbound_shares);
        }
        claims.retain(|claim| !claim.requests.is_empty());
        if claims.is_empty() {
            return Ok(None);
        }
        let known = self.demands_by_claims.entry(claims.iter().map(Arc::as_ptr).collect());
        Ok(Some(
            known.or_insert_with(|| self.demands.share(DeviceDemand { claims }.into())).clone(),
        ))
    }

    /// Returns `None` for a claim that keeps the devices that it has.
    fn claim(
        &mut self,
        pod: &NamespacedName,
        entry: &PodResourceClaim,
        claimant: Claimant,
        ties: &mut Volumes,
    ) -> Result<Option<Arc<DemandedClaim>>, String> {
        let objects = &self.index.devices;
        let key = |name: &Text| NamespacedName::new(pod.namespace(), name);
        let shared = entry.resource_claim_name.as_ref().map(key);
        let existing = match &shared {
            Some(key) => {
                let claim = objects.claims.get(key).filter(|claim| !claim.is_deleting);
                Some(
                    claim
                        .ok_or_else(|| format!("ResourceClaim {key} does not exist; create it"))?,
                )
            }
            None if claimant == Claimant::Itself => self.generated_claim(pod, &entry.name),
            None => None,
        };
        if let Some(allocation) = existing.and_then(|claim| claim.allocation.as_ref()) {
            let is_staying = |name: &Text| {
                let node = self.index.nodes.get(name.as_str());
                node.is_some_and(|it| {
                    !it.metadata.is_deleting() && !it.has_taint(keys::DISRUPTED_TAINT)
                })
            };
            // A node's own devices are released once their pods have left it.
            if allocation.node().is_none_or(|node| claimant == Claimant::Itself && is_staying(node))
            {
                ties.placement.push(allocation.terms.clone());
                return Ok(None);
            }
        }
        let spec = match (existing, &entry.resource_claim_template_name) {
            (Some(claim), _) => &claim.spec,
            (None, Some(name)) => objects.templates.get(&key(name)).ok_or_else(|| {
                format!("ResourceClaimTemplate {} does not exist; create it", key(name))
            })?,
            (None, None) => return Err("set resourceClaimName or resourceClaimTemplateName".into()),
        };
        let Compiled { mut claim, placement } = self.compile_once(&entry.name, spec)?;
        ties.placement.extend(placement);
        if let Some(key) = shared.filter(|key| !claim.requests.is_empty() && self.users_of(key) > 1)
        {
            if !self.counted.insert(key.clone()) {
                let follower = DemandedClaim { usage: ClaimUsage::Follows, ..(*claim).clone() };
                claim = self.claims.share(follower.into());
            }
            let share = UnboundShare { kind: Kind::ResourceClaim, claim: key, key: keys::HOSTNAME };
            ties.unbound_shares.push(share);
        }
        Ok(Some(claim))
    }

    fn generated_claim(&self, pod: &NamespacedName, name: &str) -> Option<&'a ResourceClaimRow> {
        let all = self.generated.get_or_init(|| {
            let mut all = GeneratedClaims::default();
            for (key, claim) in &self.index.devices.claims {
                if let Some((pod, name)) = claim.made_for.as_ref().filter(|_| !claim.is_deleting) {
                    all.insert((key.namespace(), pod, name), claim);
                }
            }
            all
        });
        all.get(&(pod.namespace(), pod.name(), name)).copied()
    }

    fn users_of(&self, claim: &NamespacedName) -> usize {
        let all = self.users.get_or_init(|| {
            let mut all = BTreeMap::new();
            for (key, pod) in self.index.pods.iter().filter(|(_, it)| it.stage != Stage::Finished) {
                for name in pod.shape.resource_claims.iter().flat_map(|it| &it.resource_claim_name)
                {
                    *all.entry(NamespacedName::new(key.namespace(), name)).or_default() += 1;
                }
            }
            all
        });
        all.get(claim).copied().unwrap_or(0)
    }

    fn extended_resource(
        &mut self,
        resource: &Text,
        count: i64,
    ) -> Result<Option<Arc<DemandedClaim>>, String> {
        let Some(class) = self.index.devices.class_serving(resource) else { return Ok(None) };
        let key = (resource.clone(), count);
        if !self.extended.contains_key(&key) {
            let request = ExactRequest {
                device_class_name: class.clone(),
                count: Some(count.unsigned_abs()),
                ..ExactRequest::default()
            };
            let claim = DemandedClaim {
                name: resource.clone(),
                usage: ClaimUsage::ExtendedResource,
                requests: vec![vec![self.alternative(resource.clone(), &request)?]],
                constraints: Vec::new(),
            };
            self.extended.insert(key.clone(), claim.into());
        }
        Ok(self.extended.get(&key).cloned())
    }

    fn compile_once(
        &mut self,
        name: &Text,
        spec: &'a Arc<DeviceClaim>,
    ) -> Result<Compiled, String> {
        let key = (Arc::as_ptr(spec), name.clone());
        if let Some(known) = self.compiled.get(&key) {
            return known.clone();
        }
        let compiled = self.compile(name, spec);
        self.compiled.insert(key, compiled.clone());
        compiled
    }

    fn compile(&mut self, name: &Text, spec: &DeviceClaim) -> Result<Compiled, String> {
        if spec.requests.len() > MAX_DEVICES {
            return Err(format!("it has more than {MAX_DEVICES} requests; split it"));
        }
        let mut claim = DemandedClaim {
            name: name.clone(),
            usage: ClaimUsage::Takes,
            requests: Vec::new(),
            constraints: spec.constraints.clone(),
        };
        let mut placement = Vec::new();
        for request in &spec.requests {
            let alternatives = self.alternatives(request)?;
            match self.shared_slice_for(&claim, &alternatives) {
                Some(terms) => placement.push(terms),
                None => claim.requests.push(alternatives),
            }
        }
        Ok(Compiled { claim: self.claims.share(claim.into()), placement })
    }

    /// The nodes that reach a slice which belongs to no node, and which could serve the request.
    fn shared_slice_for(
        &self,
        claim: &DemandedClaim,
        request: &[Alternative],
    ) -> Option<Vec<Requirements>> {
        let objects = &self.index.devices;
        let alone = DemandedClaim {
            requests: vec![request.to_vec()],
            constraints: Vec::new(),
            ..claim.clone()
        };
        let mut allocator = Allocator::default();
        let slice = objects.slices.values().filter(|it| it.node.is_none()).find(|slice| {
            let devices = slice.devices(&BTreeSet::new());
            allocator.allocate([&alone].into_iter(), &devices).is_ok_and(|it| it.is_some())
        })?;
        Some(slice.terms.clone())
    }

    fn alternatives(&mut self, request: &DeviceRequest) -> Result<Vec<Alternative>, String> {
        let name = &request.name;
        match (&request.exactly, &request.first_available[..]) {
            (Some(exact), []) => Ok(vec![self.alternative(name.clone(), exact)?]),
            (None, list) if (1..=MAX_ALTERNATIVES).contains(&list.len()) => list
                .iter()
                .map(|it| self.alternative(format!("{name}/{}", it.name).into(), it))
                .collect(),
            _ => Err(format!(
                "give its request {name} either `exactly`, or a `firstAvailable` of at most \
                 {MAX_ALTERNATIVES} entries"
            )),
        }
    }

    fn alternative(&mut self, name: Text, request: &ExactRequest) -> Result<Alternative, String> {
        let class_name = &request.device_class_name;
        let Some(class) = self.index.devices.classes.get(class_name) else {
            return Err(format!(
                "DeviceClass {class_name} does not exist; install its driver, or correct deviceClassName"
            ));
        };
        if request.capacity.is_some() {
            return Err(format!(
                "its request {name} has capacity.requests, which is not supported"
            ));
        }
        let count = match (request.allocation_mode, request.count.unwrap_or(1).max(1) as usize) {
            (AllocationMode::All, _) => DeviceCount::All,
            (_, count @ ..=MAX_DEVICES) => DeviceCount::Exactly(count),
            (_, count) => {
                return Err(format!(
                    "{name} asks for {count} devices; a claim gets at most {MAX_DEVICES}"
                ));
            }
        };
        let mut selectors = Vec::new();
        for selector in class.spec.selectors.iter().chain(&request.selectors) {
            let expression = &selector.cel.expression;
            let compiled = self.selectors.entry(expression.clone());
            let compiled =
                compiled.or_insert_with(|| DeviceSelector::compile(expression).map(Arc::new));
            selectors.push(compiled.clone()?);
        }
        let has_admin_access = request.admin_access;
        Ok(Alternative { name, class: class_name.clone(), selectors, count, has_admin_access })
    }
}
