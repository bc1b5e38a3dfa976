//! A process that runs contenders, and is started again when one of them spoils it.
//!
//! A fault on a GPU fails every later call of its process, and a hang cannot be interrupted. So a new process takes
//! the case, and sets the other contenders up again as their turns come.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::process::Process;
use super::protocol::{Failure, FailureKind, Loaded, Ready, Request, Seconds};
use crate::device::DeviceChoice;

pub struct Worker {
    command: Command,
    device: DeviceChoice,
    peers: bool,
    timeout: Duration,
    /// The name of the current case, and the folder of its files.
    case: (String, PathBuf),
    running: Option<Running>,
}

struct Running {
    process: Process,
    has_case: bool,
    prepared: BTreeSet<String>,
}

impl Worker {
    pub fn new(command: Command, device: DeviceChoice, peers: bool, timeout: Duration) -> Self {
        Self { command, device, peers, timeout, case: Default::default(), running: None }
    }

    /// Returns the versions of its libraries.
    pub fn start(&mut self) -> Result<BTreeMap<String, String>, Failure> {
        let mut process = Process::spawn(&mut self.command, self.timeout)?;
        let versions = process.ask(&Request::Start { device: self.device.clone(), peers: self.peers })?;
        self.running = Some(Running { process, has_case: false, prepared: BTreeSet::new() });
        Ok(versions)
    }

    pub fn stop(&mut self) {
        self.running = None;
    }

    fn running(&mut self) -> Result<&mut Running, Failure> {
        if self.running.is_none() {
            self.start()?;
        }
        Ok(self.running.as_mut().expect("it has been started"))
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Failure> {
        let reply = self.running()?.process.ask(request);
        if reply.as_ref().is_err_and(|failure| failure.kind == FailureKind::Fault) {
            self.stop();
        }
        reply
    }

    pub fn load(&mut self, case: String, folder: PathBuf) -> Result<Loaded, Failure> {
        self.case = (case.clone(), folder.clone());
        let loaded = self.ask(&Request::Load { case, folder })?;
        let running = self.running()?;
        running.has_case = true;
        running.prepared.clear();
        Ok(loaded)
    }

    pub fn prepare(&mut self, name: &str) -> Result<Ready, Failure> {
        if !self.running()?.has_case {
            let (case, folder) = self.case.clone();
            self.load(case, folder)?;
        }
        let ready = self.ask(&Request::Prepare { name: name.into() })?;
        self.running()?.prepared.insert(name.into());
        Ok(ready)
    }

    pub fn time(&mut self, name: &str, trials: usize) -> Result<Seconds, Failure> {
        if !self.running()?.prepared.contains(name) {
            self.prepare(name)?;
        }
        self.ask(&Request::Time { name: name.into(), trials })
    }
}
