//! Where settings come from. A flag beats a variable, which beats `dio.yaml`, which beats nginx's file.

use std::path::{Path, PathBuf};

use super::discovery::{Discovery, discover};
use super::draft::{Draft, spelled};
use super::field::Field;
use super::flags::Flags;
use super::node::Entry;
use super::reader::{ConfigErrors, Environment, Origin, printable};
use super::settings::FIELDS;
use super::value::Shape;
use super::{Checks, Loaded, Satisfy, Settings, Site, nginx};

#[derive(clap::Args, Clone, Default)]
pub(crate) struct Sources {
    /// Settings file [default: the nearest dio.yaml, unless backends are given another way]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// A backend, as [ID=]URL[;KEY=VALUE]...; repeat for more
    #[arg(short, long, value_name = "URL")]
    backend: Vec<String>,
    /// Take sites, pools and access rules from an nginx configuration
    #[arg(long, value_name = "FILE")]
    pub(crate) nginx: Option<PathBuf>,
    /// Take only this pool, and sit behind the nginx that does the rest
    #[arg(long, value_name = "NAME", requires = "nginx")]
    upstream: Option<String>,
    #[command(flatten)]
    flags: Flags,
}

impl Sources {
    /// Reads every source afresh, so a reload is another call.
    pub(crate) fn load(&self) -> Result<Loaded, ConfigErrors> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value)));
        self.load_in(environment.collect(), &std::env::current_dir().unwrap_or_default())
    }

    pub(super) fn load_in(
        &self,
        environment: Environment,
        folder: &Path,
    ) -> Result<Loaded, ConfigErrors> {
        let variable = |name: &str| environment.get(name).filter(|value| !value.is_empty());
        let named = self.config.clone().or_else(|| variable("DIO_CONFIG").map(PathBuf::from));
        let has_backends =
            !self.backend.is_empty() || self.nginx.is_some() || variable("DIO_BACKENDS").is_some();
        let Discovery { found, passed_over } =
            if named.is_some() || has_backends { Discovery::default() } else { discover(folder) };
        let is_absent = |path: &&PathBuf| matches!(path.try_exists(), Ok(false));
        if let Some(path) = named.iter().chain(&self.nginx).find(is_absent) {
            return Err(ConfigErrors::absent([format!("{}: file not found", path.display())]));
        }

        let mut draft = Draft::new(environment);
        let mut handover = None;
        if let Some(path) = &self.nginx {
            let import = nginx::import(path, self.upstream.as_deref(), &mut draft.reader);
            // Half an import would only add errors that follow from these.
            draft.reader.verdict()?;
            handover = import.handover;
            draft.add(import.entries);
        }
        let imported = Vec::from_iter(draft.layered_sites().into_iter().map(|(site, _)| site));
        if let Some(path) = &found {
            draft.reader.notice(&Origin::whole(path), "found, and used for settings");
        }
        if let Some(path) = named.or(found)
            && let Some(text) = draft.reader.read_file(&path, &Origin::whole(&path))
        {
            draft.add_yaml(&text, &path);
        }
        draft.add_environment();
        self.add_flags(&mut draft);
        keep_access_rules(imported, &mut draft);
        if !draft.origins.contains_key("backends")
            && draft.pools.is_empty()
            && !draft.reader.failed()
        {
            let hint =
                "name them with -b URL, in a dio.yaml (see `dio init`), or with --nginx FILE";
            let lines = passed_over.into_iter().chain([format!("no backends: {hint}")]);
            return Err(ConfigErrors::absent(lines));
        }
        draft.takes_nginxs_place = self.nginx.is_some() && self.upstream.is_none();
        let mut loaded = draft.finish()?;
        loaded.notices.extend(passed_over.iter().map(|line| printable(line)));
        loaded.notices.extend(handover.iter().flat_map(|it| it.lines(&loaded.settings)));
        Ok(loaded)
    }

    fn add_flags(&self, draft: &mut Draft) {
        let mut entries = self.flags.entries(&mut draft.reader);
        if !self.backend.is_empty() {
            let origin = Origin::Named("--backend".into());
            let mut list = spelled(Shape::List, &self.backend, &origin, &mut draft.reader);
            list.number_items();
            entries.push(Entry::new("backends", list));
        }
        draft.add(entries);
    }
}

/// A stronger source replaces a whole setting, and would so drop the nginx file's access rules.
fn keep_access_rules(imported: Vec<Site>, draft: &mut Draft) {
    /// Beside the checks, these decide which rules a request meets, and whose address they see.
    const GUARDS: [&str; 7] = [
        "locations",
        "rules",
        "variables",
        "verify_client",
        "trusted_proxies",
        "address_header",
        "address_recursive",
    ];
    if !imported.iter().any(Site::has_access_rules) {
        return;
    }
    let whole = |site: Site| Settings { site: site.into(), ..Settings::default() };
    let (unset, now) =
        (Settings::default(), draft.layered_sites().into_iter().map(|(site, _)| site));
    let (mut replaced, count) = (Vec::new(), now.len());
    if count != imported.len() {
        replaced.push("sites");
    }
    for (before, now) in
        imported.into_iter().zip(now).filter(|(before, _)| before.has_access_rules())
    {
        let (before, now) = (whole(before), whole(now));
        let is_replaced = |field: &&Field<Settings>| {
            // With `any`, a new list of addresses would be a way round a password.
            let was_set = !(field.is_same)(&before, &unset)
                || field.name == "satisfy"
                || (field.name == "address_rules" && before.site.satisfy == Satisfy::Any);
            let is_guard = GUARDS.contains(&field.name) || Checks::keeps_out(field.name);
            is_guard && was_set && !(field.is_same)(&before, &now)
        };
        replaced.extend(FIELDS.iter().filter(is_replaced).map(|field| field.name));
    }
    for name in replaced {
        let by_field = draft.sources.get(name).is_some_and(|&source| source > 1);
        let name = if by_field { name } else { "sites" };
        if let Some(origin) = draft.origins.get(name) {
            draft
                .reader
                .error(origin, format!("`{name}` would replace access rules of the nginx file"));
        }
    }
}
