//! A child process that answers requests within a time limit.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use serde::de::DeserializeOwned;

use super::protocol::{Failure, FailureKind, REPLY_MARK, Request};

/// Dropping it kills the process. If this program is killed instead, the process ends when its stdin does.
pub struct Process {
    child: Child,
    replies: Receiver<String>,
    timeout: Duration,
}

fn forward_replies(stdout: ChildStdout, replies: Sender<String>) {
    for line in BufReader::new(stdout).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        match line.split_once(REPLY_MARK) {
            Some((_, reply)) => replies.send(reply.into()).unwrap_or_default(),
            None => eprintln!("{line}"),
        }
    }
}

impl Process {
    pub fn spawn(command: &mut Command, timeout: Duration) -> Result<Self, Failure> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().map_err(|error| Failure {
            kind: FailureKind::Unavailable,
            reason: format!("{} does not start: {error}", command.get_program().display()),
        })?;
        let stdout = child.stdout.take().expect("it was piped");
        let (sender, replies) = channel();
        std::thread::spawn(move || forward_replies(stdout, sender));
        Ok(Self { child, replies, timeout })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Failure> {
        let line = serde_json::to_string(request).map_err(Failure::fault)?;
        // If the process has ended, the missing reply says so.
        writeln!(self.child.stdin.as_mut().expect("it was piped"), "{line}").ok();
        match self.replies.recv_timeout(self.timeout) {
            Ok(reply) => serde_json::from_str(&reply).map_err(Failure::fault)?,
            Err(RecvTimeoutError::Timeout) => Err(Failure::fault(format!("it gave no answer in {:?}", self.timeout))),
            Err(RecvTimeoutError::Disconnected) => {
                let status = self.child.wait().map_err(Failure::fault)?;
                Err(Failure::fault(format!("its process ended with {status}")))
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
