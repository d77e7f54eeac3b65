//! `drive_managed_smr` and `qlc`: drives that only their model gives away.

use std::sync::LazyLock;

use serde::Deserialize;

use super::count;
use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::host::disk::Disk;
use crate::cli::doctor::survey::Survey;

const SMR: Check = Check("drive_managed_smr");
const QLC: Check = Check("qlc");

const SMR_ADVICE: &str = "Such a drive stalls under small or scattered writes, the more so when \
    full. Give the pool the whole device (format --emulate), with no filesystem or other user, so \
    that all writes are large and in order; or replace it with a host-managed or CMR drive.";
const QLC_ADVICE: &str = "Once its cache is full, QLC flash writes at a fraction of its rated \
    speed. Plan by the sustained rate, or use TLC drives where writes go on for long.";
const CUT_ADVICE: &str = "Read the whole model with smartctl -i. If it is the QLC one, plan by its \
    sustained write rate, which is a fraction of its rated speed.";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Known {
    drive_managed_smr: Vec<Family>,
    qlc: Vec<Family>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Family {
    family: String,
    patterns: Vec<String>,
    #[serde(default)]
    cut: Vec<String>,
    source: String,
}

static KNOWN: LazyLock<Known> =
    LazyLock::new(|| toml::from_str(include_str!("models.toml")).expect("models.toml is valid"));

fn family_of<'a>(families: &'a [Family], model: &str) -> Option<&'a Family> {
    let model = model.to_uppercase().replace('_', " ");
    families.iter().find(|family| {
        family.patterns.iter().any(|pattern| {
            let pattern = glob::Pattern::new(&format!("*{}*", pattern.to_uppercase()));
            pattern.expect("models.toml holds globs").matches(&model)
        })
    })
}

/// Why `disk` is taken for drive-managed SMR, if it is.
pub fn smr_evidence(disk: &Disk) -> Option<String> {
    let model = &disk.model;
    match family_of(&KNOWN.drive_managed_smr, model) {
        _ if disk.host_managed => None,
        Some(Family { family, source, .. }) => Some(format!(
            "{model} ({family}) is drive-managed SMR, though it shows no zones; source: {source}"
        )),
        None => (disk.declares_smr)
            .then(|| format!("{model} says in zoned_cap that it manages its own shingles")),
    }
}

pub fn drive_managed_smr(survey: &Survey) -> Vec<Finding> {
    let findings = survey.disks.iter().filter_map(|disk| {
        let evidence = smr_evidence(disk)?;
        Some(SMR.warn(disk.path(), evidence, SMR_ADVICE))
    });
    SMR.or_ok(findings.collect(), "disks", &none_known(survey))
}

pub fn qlc(survey: &Survey) -> Vec<Finding> {
    let findings = survey.disks.iter().filter_map(|disk| {
        let model = &disk.model;
        if let Some(Family { family, source, .. }) = family_of(&KNOWN.qlc, model) {
            let evidence = format!("{model} ({family}) has QLC flash; source: {source}");
            return Some(QLC.warn(disk.path(), evidence, QLC_ADVICE));
        }
        let mut families = KNOWN.qlc.iter().filter(|_| disk.model_truncated);
        let family = &families.find(|family| family.cut.contains(model))?.family;
        let evidence =
            format!("sysfs cuts the model to \"{model}\", which fits the {family} among others");
        Some(QLC.ok(disk.path(), evidence))
    });
    QLC.or_ok(findings.collect(), "disks", &none_known(survey))
}

fn none_known(survey: &Survey) -> String {
    format!("no known model among {}", count(survey.disks.len(), "disk"))
}

/// Raises the finding on a drive's model where the drive shows the symptoms of its kind.
pub fn confirm(findings: &mut [Finding], symptoms: &[Finding]) {
    let is_about_model = |finding: &&mut Finding| [SMR.0, QLC.0].contains(&finding.check);
    for finding in findings.iter_mut().filter(is_about_model) {
        let mut alarms = symptoms.iter().filter(|s| s.severity != Severity::Ok);
        let Some(symptom) = alarms.find(|symptom| symptom.subject == finding.subject) else {
            continue;
        };
        finding.evidence = format!("shows {}, and {}", symptom.check, finding.evidence);
        if finding.severity == Severity::Ok {
            finding.severity = Severity::Warn;
            finding.advice = CUT_ADVICE.into();
        } else {
            finding.severity = Severity::Fail;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(model: &str) -> (bool, bool) {
        let [smr, qlc] = [&KNOWN.drive_managed_smr, &KNOWN.qlc].map(|list| family_of(list, model));
        (smr.is_some(), qlc.is_some())
    }

    #[test]
    fn every_family_has_valid_patterns_and_a_source() {
        for family in KNOWN.drive_managed_smr.iter().chain(&KNOWN.qlc) {
            assert!(family.source.starts_with("http"), "{}", family.family);
            assert!(!family.patterns.is_empty());
            for pattern in &family.patterns {
                glob::Pattern::new(&format!("*{pattern}*")).unwrap();
            }
        }
    }

    #[test]
    fn smr_models_are_known_whole_and_cut_to_16_characters() {
        for model in [
            "ST2000DM008-2FR102",
            "ST8000AS0002-1NA17Z",
            "WDC WD60EFAX-68SHWN0",
            "TOSHIBA DT02ABA400",
            "TOSHIBA MQ04ABF100",
        ] {
            assert_eq!(kind(model), (true, false), "{model}");
            assert_eq!(kind(&model[..16]), (true, false), "{model}");
        }
    }

    #[test]
    fn qlc_models_are_known() {
        for model in [
            "Samsung SSD 870 QVO 1TB",
            "Samsung_SSD_860_QVO_4TB",
            "INTEL SSDPEKNU020TZ",
            "CT2000P3SSD8",
            "Micron_5210_MTFD",
        ] {
            assert_eq!(kind(model), (false, true), "{model}");
        }
    }

    #[test]
    fn near_namesakes_are_not_accused() {
        for model in [
            "WDC WD80EFAX-68L",
            "WDC WD120EFAX-68",
            "WDC WD40EFRX-68W",
            "ST8000DM0004-1ZC",
            "ST2000DM006-2DM1",
            "TOSHIBA HDWD120",
            "Samsung SSD 870 EVO 1TB",
            "Samsung SSD 870",
            "INTEL SSDPEKKW256G7",
            "",
        ] {
            assert_eq!(kind(model), (false, false), "{model}");
        }
    }
}
