//! A running server: the real program, or the library with a clock and a store that a test controls.

use std::ops::{Deref, Range};
use std::process::{Child, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use freshet::data::Data;
use freshet_model::env::{Env, SystemEnv};
use freshet_model::time::SECOND;
use freshet_storage::Storage;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::*;
use reqwest::blocking::{RequestBuilder, Response};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::crashes::TestEnv;
use crate::support::*;

/// Publishes at once, for tests that are not about waiting.
pub const PROMPT: &str = "publish_interval = \"200ms\"\n";

/// A setting for tests on the real clock: the end of an hour has everything published, so this puts it
/// thirty minutes away.
pub fn mid_hour() -> String {
    format!("lateness = \"{}s\"\n", (SystemEnv.now() / SECOND + 1800) % 3600)
}

/// Only a failing test waits this long, so it allows for the slowest machine.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// Waits until `look` gives `expected`. A server updates its tables, markers, status and metrics one after
/// another, so each needs a wait of its own.
#[track_caller]
pub fn eventually<T: PartialEq<U> + std::fmt::Debug, U: std::fmt::Debug>(
    mut look: impl FnMut() -> T,
    expected: U,
) {
    let began = Instant::now();
    loop {
        let seen = look();
        if seen == expected {
            return;
        }
        assert!(began.elapsed() < LONGEST_WAIT, "{seen:?} never became {expected:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// Long enough for a server to do what it should not.
pub fn give_it_time() {
    std::thread::sleep(Duration::from_secs(2));
}

pub fn service(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; run this test through .ci/services"))
}

pub fn unique(stem: &str) -> String {
    format!("{stem}-{:08x}", rand::random::<u32>())
}

#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub client: reqwest::blocking::Client,
}

impl Api {
    pub fn new(url: String) -> Self {
        Self {
            url,
            client: reqwest::blocking::Client::builder().no_proxy().timeout(LONGEST_WAIT).build().unwrap(),
        }
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    pub fn put(&self, path: &str, body: &Value) -> (u16, Value) {
        answer(self.client.put(format!("{}{path}", self.url)).json(body))
    }

    pub fn delete(&self, path: &str) -> u16 {
        answer(self.client.delete(format!("{}{path}", self.url))).0
    }

    pub fn get(&self, path: &str) -> Response {
        self.client.get(format!("{}{path}", self.url)).send().unwrap()
    }

    pub fn offer(&self, body: impl Into<reqwest::blocking::Body>) -> (u16, Value) {
        answer(self.post("/v1/events").body(body))
    }

    #[track_caller]
    pub fn send(&self, body: impl Into<reqwest::blocking::Body>) -> Value {
        let (status, outcome) = self.offer(body);
        assert_eq!(status, 200, "{outcome}");
        outcome
    }

    /// The rows, or else the error.
    pub fn sql(&self, sql: &str) -> Value {
        let response = self.post("/v1/sql").json(&json!({ "sql": sql })).send().unwrap();
        if !response.status().is_success() {
            return response.json().unwrap();
        }
        response.text().unwrap().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
    }

    /// The only value of a result, or else the whole answer.
    pub fn value(&self, sql: &str) -> Value {
        let answer = self.sql(sql);
        answer[0].as_object().and_then(|row| row.values().next().cloned()).unwrap_or(answer)
    }

    pub fn status(&self) -> Value {
        self.get("/v1/status").json().unwrap()
    }

    pub fn source(&self, name: &str) -> Value {
        self.status()["sources"]
            .as_array()
            .unwrap()
            .iter()
            .find(|source| source["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    pub fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .text()
            .unwrap()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Waits until something is rewritten, and its marker says so.
    #[track_caller]
    pub fn comes_to_compact(&self) {
        eventually(|| self.metric("freshet_rewritten_bytes_total") > Some(0.0), true);
    }

    /// Waits until table `t` has each `n` of the range once, and nothing else.
    #[track_caller]
    pub fn comes_to_hold(&self, numbers: Range<i64>) {
        let count = numbers.end - numbers.start;
        let sql =
            "select count(*) as rows, count(distinct n) as different, min(n) as low, max(n) as high from t";
        eventually(
            || self.sql(sql),
            json!([{ "rows": count, "different": count, "low": numbers.start, "high": numbers.end - 1 }]),
        );
    }
}

pub fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().unwrap();
    (response.status().as_u16(), response.json().unwrap_or_default())
}

/// The program. It is killed when this is dropped.
pub struct Served {
    api: Api,
    pub child: Child,
    log: std::path::PathBuf,
}

impl Deref for Served {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Sandbox {
    pub fn serve(&self) -> Served {
        self.serve_with(&[])
    }

    pub fn serve_with(&self, variables: &[(&str, &str)]) -> Served {
        let log = self.path(unique(".log"));
        let mut command = self.command(&["serve", "--listen", "127.0.0.1:0", "--pg-listen", "127.0.0.1:0"]);
        command
            .envs(variables.iter().copied())
            .stdout(Stdio::null())
            .stderr(std::fs::File::create(&log).unwrap());
        let mut served = Served { api: Api::new(String::new()), child: command.spawn().unwrap(), log };
        while served.api.url.is_empty() {
            assert_eq!(served.child.try_wait().unwrap(), None, "{}", served.log());
            std::thread::sleep(Duration::from_millis(10));
            served.api.url.extend(served.log().lines().find_map(|line| {
                Some(serde_json::from_str::<Value>(line).ok()?["url"].as_str()?.to_owned())
            }));
        }
        served
    }

    /// The hour's marker, as `freshet wait` prints it.
    pub fn wait_for(&self, table: &str, hour: &str) -> Value {
        serde_json::from_str(&self.run(&["wait", table, "--hour", hour, "--timeout", "5m"]).ok()).unwrap()
    }

    /// The content of the hour's `_SUCCESS`, or null.
    pub fn marker(&self, table: &str, hour: &str) -> Value {
        let text = std::fs::read(self.data().join(format!("hours/{table}/{hour}/_SUCCESS")));
        text.map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap())
    }
}

impl Served {
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// HOST:PORT, for PostgreSQL's clients.
    pub fn postgres(&self) -> String {
        let address = |line| Some(serde_json::from_str::<Value>(line).ok()?["postgres"].as_str()?.to_owned());
        self.log().lines().find_map(address).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGTERM, and returns the log.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal(Signal::TERM);
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{}", self.log());
        self.log()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        drop(self.child.kill());
        let ended = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the server ended with {ended:?}");
            eprintln!(
                "{}",
                self.log()
                    .lines()
                    .filter(|line| !line.contains("DEBUG"))
                    .take(30)
                    .collect::<Vec<_>>()
                    .join("\n")
            );
        }
    }
}

impl TestEnv {
    /// A clock that shows so many minutes after ten, and runs on from there.
    pub fn at(minutes: i64) -> Arc<Self> {
        let env = Arc::new(Self::default());
        env.set(minutes);
        env
    }

    pub fn set(&self, minutes: i64) {
        self.clock_shift.store((TEN + 60 * minutes) * SECOND - SystemEnv.now(), SeqCst);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    Head,
    Get,
    Put,
    /// The object is written, and the caller has not been told yet.
    PutReply,
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// For as long as the rule says so.
    Wait,
    Hang,
    Unavailable,
}

pub type Rule = Box<dyn FnMut(Call, &str) -> Option<Fault> + Send>;

/// The data folder, behind a network that fails as told.
pub struct Flaky {
    inner: LocalFileSystem,
    rule: Mutex<Rule>,
}

impl Flaky {
    pub fn set(&self, rule: impl FnMut(Call, &str) -> Option<Fault> + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    pub fn heal(&self) {
        self.set(|_, _| None);
    }

    async fn meddle(&self, call: Call, path: &Path) -> Result<()> {
        loop {
            let fault = self.rule.lock().unwrap()(call, path.as_ref());
            match fault {
                None => return Ok(()),
                Some(Fault::Wait) => tokio::time::sleep(Duration::from_millis(20)).await,
                Some(Fault::Hang) => std::future::pending().await,
                Some(Fault::Unavailable) => {
                    return Err(Error::Generic { store: "test", source: "503 Slow Down".into() });
                }
            }
        }
    }
}

impl std::fmt::Debug for Flaky {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl std::fmt::Display for Flaky {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("flaky")
    }
}

#[async_trait]
impl ObjectStore for Flaky {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.meddle(Call::Put, path).await?;
        let written = self.inner.put_opts(path, payload, options).await?;
        self.meddle(Call::PutReply, path).await.map(|()| written)
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.meddle(Call::Put, path).await?;
        self.inner.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.meddle(if options.head { Call::Head } else { Call::Get }, path).await?;
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}

/// The library. Dropping this ends it as a crash would.
pub struct Embedded {
    api: Api,
    pub store: Arc<Flaky>,
    _runtime: tokio::runtime::Runtime,
}

impl Deref for Embedded {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Sandbox {
    pub fn embed(&self, env: &Arc<TestEnv>) -> Embedded {
        self.embed_behind(env, Box::new(|_, _| None))
    }

    /// With a store that follows `rule` from the start.
    pub fn embed_behind(&self, env: &Arc<TestEnv>, rule: Rule) -> Embedded {
        std::fs::create_dir_all(self.data()).unwrap();
        let (folder, env) = (self.data().canonicalize().unwrap(), env.clone());
        let mut config = self.config();
        (config.server.listen, config.server.pg_listen) = ("127.0.0.1:0".into(), Some("off".into()));
        let store = Arc::new(Flaky {
            inner: LocalFileSystem::new_with_prefix(&folder).unwrap(),
            rule: Mutex::new(rule),
        });
        let storage = Storage::new(
            store.clone(),
            format!("file://{}", folder.display()),
            config.storage_timeout,
            env.clone(),
        );
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .enable_all()
            .thread_stack_size(freshet_model::compute::STACK_BYTES)
            .build()
            .unwrap();
        let listener = runtime.block_on(freshet::serve::listen(&config)).unwrap();
        let (api, data) = (
            Api::new(listener.url()),
            runtime.block_on(Data::on_storage(&folder, storage, config, env)).unwrap(),
        );
        runtime.spawn(async move {
            freshet::serve::serve(&data, listener, &[], Default::default()).await.unwrap()
        });
        assert!(api.get("/readyz").status().is_success());
        Embedded { api, store, _runtime: runtime }
    }
}

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, text.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Events without ids, so that a record which is stored twice shows; so many minutes after ten.
pub fn at_minute(minute: i64, numbers: Range<i64>) -> Vec<Vec<u8>> {
    numbers
        .map(|n| {
            event(Value::Null, json!({ "n": n, "occurred_at": TEN + 60 * minute })).to_string().into_bytes()
        })
        .collect()
}

pub fn records(numbers: Range<i64>) -> Vec<Vec<u8>> {
    at_minute(0, numbers)
}
