//! A root at a `host:port` that all ranks are told.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use ccl_core::{Error, ErrorKind, Result};
use ccl_socket::tcp::Key;

use crate::bootstrap::net::{Contact, USUALLY_LISTED};
use crate::sys::warn_once;
use crate::{IpFamily, Settings};

const COMM_ID: &str = "NCCL_COMM_ID";

#[derive(Clone, Debug)]
pub struct FixedRoot {
    pub address: String,
    /// The setting that gave the address.
    pub source: &'static str,
    /// Ranks with different tags never join one job.
    pub tag: String,
    /// Whether this rank listens there, where that is not simply rank 0's job.
    pub is_host: Option<bool>,
}

impl FixedRoot {
    pub fn new(address: impl Into<String>, source: &'static str, tag: &str) -> Self {
        Self { address: address.into(), source, tag: tag.into(), is_host: None }
    }

    pub fn of_comm_id(settings: &Settings, tag: &str) -> Option<Self> {
        let mut address = settings.comm_id.clone()?;
        let has_port = address.contains(':') && !address.ends_with(']');
        if !has_port && settings.provenance.is_lenient(COMM_ID) {
            warn_once(&format!(
                "{COMM_ID} is {address:?}, with no port, so as in NCCL that is 65535"
            ));
            address += ":65535";
        }
        Some(Self::new(address, COMM_ID, tag))
    }

    pub fn port(&self) -> Option<u16> {
        self.address.rsplit_once(':')?.1.trim().parse().ok()
    }

    fn host(&self) -> &str {
        let host = self.address.rsplit_once(':').map_or(&*self.address, |(host, _)| host);
        host.trim().trim_matches(['[', ']'])
    }

    /// Whether it means loopback on every host, so that the whole job is on this one. A host's own
    /// name does not, though it often resolves to loopback there.
    pub fn is_loopback(&self) -> bool {
        let host = self.host().trim_end_matches('.').to_lowercase();
        let names = ["localhost", "localhost4", "localhost6", "ip6-localhost", "ip6-loopback"];
        let is_short_form = host.starts_with("127.") && !host.contains(char::is_alphabetic);
        host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
            || is_short_form
            || host.ends_with(".localhost")
            || names.contains(&host.split(".localdomain").next().unwrap_or_default())
    }

    /// The inner error is for a name that does not resolve, as it may later.
    pub fn resolve(&self, settings: &Settings) -> Result<Result<Contact>> {
        let Self { address, source, tag, .. } = self;
        let bad = |cause: &str| {
            let problem = format_args!("{source} is {address:?}: {cause}");
            let remedy = "give rank 0's host:port, ipv4:port or [ipv6]:port";
            Error::new(ErrorKind::InvalidSetting, problem, remedy)
        };
        let host = self.host();
        let port = match self.port() {
            None => return Err(bad("it does not end in a port")),
            Some(0) => return Err(bad("the other ranks cannot know a port that the system picks")),
            Some(_) if host.is_empty() || host.contains(['/', ' ', ',', '[', '"', '\'']) => {
                return Err(bad("that is not a host's name or address"));
            }
            Some(port) => port,
        };
        let found = match (host, port).to_socket_addrs() {
            Ok(found) => found,
            Err(cause) => {
                let problem =
                    format_args!("{source} is {address:?}, which does not resolve: {cause}");
                let remedy =
                    "check the name and this host's name service, or raise CCL_SETUP_TIMEOUT";
                return Ok(Err(Error::new(ErrorKind::Timeout, problem, remedy)));
            }
        };
        let mut addresses: Vec<_> = found.flat_map(without_wildcard).collect();
        addresses.sort_by_key(|it| it.is_ipv6() != (settings.family == Some(IpFamily::V6)));
        addresses.dedup();
        addresses.truncate(USUALLY_LISTED);
        let secret = settings.secret.as_ref().map_or(&[][..], |secret| &secret.0);
        let token = Key::PUBLIC.derive("address", &[secret, tag.as_bytes()]).0;
        Ok(Ok(Contact { token, addresses }))
    }
}

/// A wildcard leads to this host. The root listens on the job's interfaces in any case.
fn without_wildcard(mut address: SocketAddr) -> Vec<SocketAddr> {
    let on = |ip: IpAddr| SocketAddr::new(ip, address.port());
    match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => vec![on(Ipv4Addr::LOCALHOST.into())],
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
            vec![on(Ipv4Addr::LOCALHOST.into()), on(Ipv6Addr::LOCALHOST.into())]
        }
        ip => {
            address.set_ip(ip);
            vec![address]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_known_in_every_spelling() {
        let is_loopback = |host: &str| FixedRoot::new(format!("{host}:1"), "", "").is_loopback();
        let all = "LocalHost localhost. localhost.localdomain ip6-localhost a.localhost 127.1 \
                   127.0.1.1 [::1] [::ffff:127.0.0.1]";
        all.split(' ').for_each(|host| assert!(is_loopback(host), "{host}"));
        let others = "0.0.0.0 [::] node7 localhost.example.org 127.example.org 10.0.0.127";
        others.split(' ').for_each(|host| assert!(!is_loopback(host), "{host}"));
    }
}
