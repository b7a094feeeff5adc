//! Finds the columns of a trace by their names.

use anyhow::{Context, Result, bail};

use super::{InputIncludes, TimeUnit, nested::plain, numbers, quoted, times::is_clock_time};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Field {
    Time,
    Input,
    Output,
    CacheRead,
    CacheWrite,
    CacheWrite5m,
    CacheWrite1h,
    Model,
    Total,
}

/// For each field, best first, without case or punctuation.
const NAMES: [&str; 9] = [
    "timestamp time arrival arrivaltime arrivedat starttime startedat start createdat created datetime ts t \
     seconds offset date",
    "inputtokens inputlength contexttokens prompttokens requesttokens tokensin inputusage input",
    "outputtokens outputlength generatedtokens completiontokens responsetokens tokensout outputusage output",
    "cachereadinputtokens cachereadtokens cacheread cachereads cachedtokens cachedinputtokens inputcachedtokens \
     inputcacheread cachedprompttokens prompttokenscached promptcachereadtokens tokenscached cached",
    "cachecreationinputtokens cachewritetokens cachewrite cachewrites cachewriteinputtokens cachecreationtokens \
     cachecreation inputcachecreation inputcachewrite promptcachewritetokens",
    "cachewrite5m cachewritetokens5m cachewrite5mtokens ephemeral5minputtokens",
    "cachewrite1h cachewritetokens1h cachewrite1htokens ephemeral1hinputtokens",
    "model responsemodel requestmodel modelname providedmodelname modelid modelversion",
    "totaltokens total",
];
/// OpenTelemetry's conventions, and others like them, put these before a name.
const PREFIXES: [&str; 6] = ["genaiusage", "genai", "aiusage", "usagedetails", "usage", "llm"];
/// The Console's export of usage has this column.
const CONSOLE_TOTALS: &str = "usageinputtokensnocache";
/// They may end the name of the time.
const UNIT_SUFFIXES: [(&str, TimeUnit); 7] = [
    ("s", TimeUnit::S),
    ("sec", TimeUnit::S),
    ("seconds", TimeUnit::S),
    ("ms", TimeUnit::Ms),
    ("milliseconds", TimeUnit::Ms),
    ("us", TimeUnit::Us),
    ("ns", TimeUnit::Ns),
];
const NEEDED: [Field; 3] = [Field::Time, Field::Input, Field::Output];

impl Field {
    fn name(self) -> &'static str {
        ["time", "input_tokens", "output_tokens"].get(self as usize).unwrap_or(&"a count")
    }
}

pub(super) struct Row {
    values: [Option<String>; NAMES.len()],
    pub convention: Option<InputIncludes>,
}

impl Row {
    pub fn get(&self, field: Field) -> Option<&str> {
        self.values[field as usize].as_deref().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn needed(&self, field: Field) -> Result<&str> {
        self.get(field).with_context(|| format!("it has no value for {}", field.name()))
    }
}

pub(super) struct Columns {
    /// As the file spells them.
    names: Vec<String>,
    /// Indexed by [`Field`].
    positions: [Option<usize>; NAMES.len()],
    pub unit: Option<TimeUnit>,
    convention: Option<InputIncludes>,
    pub is_console_totals: bool,
    /// Every column that is named like a time, best first.
    times: Vec<(usize, Option<TimeUnit>)>,
    /// The day, which may stand apart from the time of day.
    date: Option<usize>,
}

impl Columns {
    pub fn find<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let names: Vec<_> = names.map(String::from).collect();
        let plain: Vec<_> = names.iter().map(|name| plain(name)).collect();
        let is_opentelemetry = plain.iter().any(|name| name.starts_with(PREFIXES[0]));
        let is_console_totals = plain.iter().any(|name| name == CONSOLE_TOTALS);
        let plain: Vec<_> = plain
            .iter()
            .map(|name| PREFIXES.iter().find_map(|start| name.strip_prefix(start)).unwrap_or(name))
            .collect();
        let position = |wanted: &str| plain.iter().position(|&name| name == wanted);
        let mut positions = NAMES.map(|wanted| wanted.split(' ').find_map(position));
        let unit_of = |name: &str, suffix: &str| match (name, suffix) {
            // Mooncake's traces count milliseconds, and do not say so.
            ("timestamp", "") => Some(position("inputlength").map(|_| TimeUnit::Ms)),
            (_, "") => Some((name == "seconds").then_some(TimeUnit::S)),
            _ => UNIT_SUFFIXES.into_iter().find(|unit| unit.0 == suffix).map(|unit| Some(unit.1)),
        };
        let mut times = Vec::new();
        for name in NAMES[0].split(' ') {
            let named = |(at, column): (usize, &&str)| Some((at, unit_of(name, column.strip_prefix(name)?)?));
            for time in plain.iter().enumerate().filter_map(named) {
                // "ts" is also "t" in seconds.
                if times.iter().all(|&(at, _)| at != time.0) {
                    times.push(time);
                }
            }
        }
        positions[0] = times.first().map(|time| time.0);
        let name_of = |field: Field| positions[field as usize].map_or("", |position| plain[position]);
        let has_apis_names = name_of(Field::CacheRead) == "cachereadinputtokens"
            || name_of(Field::CacheWrite) == "cachecreationinputtokens";
        let convention = match name_of(Field::Input) {
            // As OpenAI's API and LiteLLM count.
            "prompttokens" => Some(InputIncludes::ReadsAndWrites),
            _ if is_opentelemetry => Some(InputIncludes::ReadsAndWrites),
            "inputtokens" if has_apis_names => Some(InputIncludes::Nothing),
            // The Console's log of requests.
            _ if name_of(Field::CacheWrite5m) == "cachewrite5m" => Some(InputIncludes::Nothing),
            _ => None,
        };
        Self { convention, is_console_totals, positions, unit: None, times, date: position("date"), names }
    }

    /// By a row's values, since a column called "time" may hold a latency.
    pub fn choose_time(&mut self, value: impl Fn(usize) -> Option<String>) -> Result<()> {
        let holding = |is_right: fn(&str) -> bool| {
            let holds =
                |(at, _): &&(usize, _)| self.time(*at, &value).is_some_and(|time| is_right(time.trim()));
            self.times.iter().filter(holds).copied().collect::<Vec<_>>()
        };
        let mut chosen = self.times[0];
        if self.times.len() > 1 {
            match (&holding(is_clock_time)[..], &holding(|time| numbers::readings(time) != [None; 2])[..]) {
                (&[best, ..], _) | (_, &[best]) => chosen = best,
                (_, [one, other, ..]) => bail!(
                    "either of the columns {} and {} may say when a call was made; rename the one that does not",
                    quoted(&self.names[one.0]),
                    quoted(&self.names[other.0])
                ),
                _ => {}
            }
        }
        let name = &self.names[chosen.0];
        let may_be_latency = plain(name).strip_prefix("time").is_some_and(|rest| !rest.starts_with("stamp"));
        if may_be_latency && holding(is_clock_time).is_empty() {
            let holds_date =
                |&at: &usize| value(at).is_some_and(|it| it.contains(':') && is_clock_time(it.trim()));
            if let Some(dated) = (0..self.names.len()).find(holds_date) {
                bail!(
                    "either of the columns {} and {} may say when a call was made; rename that one to timestamp",
                    quoted(&self.names[dated]),
                    quoted(name)
                );
            }
        }
        self.positions[0] = Some(chosen.0);
        self.unit = chosen.1;
        Ok(())
    }

    /// Refuses a column that seems to count cached tokens of a kind for which none is known.
    pub fn check_cache_names(&self) -> Result<()> {
        let has = |field: Field| self.positions[field as usize].is_some();
        let has_reads = has(Field::CacheRead);
        let has_writes = [Field::CacheWrite, Field::CacheWrite5m, Field::CacheWrite1h].into_iter().any(has);
        let is_left_out = |name: &str| match name {
            _ if !name.contains("cache") || !name.contains("tok") || name.contains("cost") => false,
            _ if name.contains("writ") || name.contains("creat") => !has_writes,
            _ if name.contains("read") || name.contains("hit") => !has_reads,
            _ => !has_reads && !has_writes,
        };
        let Some(name) = self.names.iter().find(|name| is_left_out(&plain(name))) else { return Ok(()) };
        bail!(
            "{} seems to count cached tokens; rename it cache_read_tokens or cache_write_tokens, or remove it",
            quoted(name)
        )
    }

    pub fn describe(&self) -> String {
        let roles = [
            "time",
            "input",
            "output",
            "cache reads",
            "cache writes",
            "5-minute writes",
            "1-hour writes",
            "model",
        ];
        let used = |(role, position): (_, Option<usize>)| {
            Some(format!("{role} from {}", quoted(&self.names[position?])))
        };
        format!(
            "Columns used: {}.",
            Vec::from_iter(roles.into_iter().zip(self.positions).filter_map(used)).join(", ")
        )
    }

    pub fn missing(&self) -> Vec<&'static str> {
        NEEDED
            .into_iter()
            .filter(|&field| self.positions[field as usize].is_none())
            .map(Field::name)
            .collect()
    }

    fn time(&self, position: usize, value: impl Fn(usize) -> Option<String>) -> Option<String> {
        let time = value(position)?;
        let is_time_of_day = time.trim().find(':').is_some_and(|colon| colon <= 2);
        let date = self.date.filter(|&date| is_time_of_day && date != position).and_then(value);
        Some(date.map(|date| format!("{} {}", date.trim(), time.trim())).unwrap_or(time))
    }

    pub fn row(&self, value: impl Fn(usize) -> Option<String>) -> Row {
        let values = std::array::from_fn(|field| {
            let position = self.positions[field]?;
            if field == Field::Time as usize { self.time(position, &value) } else { value(position) }
        });
        Row { values, convention: self.convention }
    }
}
