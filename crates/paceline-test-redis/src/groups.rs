//! Servers that work together, with timers short enough for a test.

use std::collections::HashMap;

use crate::{Server, server::encode, wait_until};

/// A primary and its replica, watched by three sentinels. Kill the primary for a failover.
pub struct Sentinels {
    pub sentinels: [Server; 3],
    pub primary: Server,
    pub replica: Server,
    sentinel_password: Option<String>,
}

impl Sentinels {
    pub fn start() -> Self {
        Self::with_passwords(None, None)
    }

    pub fn with_passwords(password: Option<&str>, sentinel_password: Option<&str>) -> Self {
        let line = |name| password.map(|password| format!("{name} {password:?}\n")).unwrap_or_default();
        let login = line("masterauth");
        let primary = Server::with_config(password, &login);
        let replica =
            Server::with_config(password, &format!("{login}replicaof 127.0.0.1 {}", primary.port()));
        wait_until("the replica is in step", || replica.info("master_link_status").as_deref() == Some("up"));
        let config = format!(
            "sentinel monitor main 127.0.0.1 {} 2\n\
             sentinel down-after-milliseconds main 1000\n\
             sentinel failover-timeout main 2000\n{}",
            primary.port(),
            line("sentinel auth-pass main"),
        );
        let sentinels = [(); 3].map(|()| Server::with_config(sentinel_password, &config));
        for sentinel in &sentinels {
            wait_until("the sentinels know the replica and each other", || {
                let known: HashMap<String, String> = sentinel.query(&["SENTINEL", "MASTER", "main"]);
                known["num-slaves"] == "1" && known["num-other-sentinels"] == "2"
            });
        }
        Self { sentinels, primary, replica, sentinel_password: sentinel_password.map(Into::into) }
    }

    pub fn url(&self) -> String {
        let option = self.sentinel_password.as_deref().map(|it| format!("?sentinel_password={}", encode(it)));
        let credentials = self.primary.credentials();
        let hosts = hosts(&self.sentinels);
        format!("redis+sentinel://{credentials}{hosts}/main{}", option.unwrap_or_default())
    }
}

/// Three primaries, each with a third of the slots.
pub struct Cluster {
    pub nodes: [Server; 3],
}

impl Cluster {
    pub fn start() -> Self {
        let nodes =
            [(); 3].map(|()| Server::with_config(None, "cluster-enabled yes\ncluster-port {spare_port}"));
        let slots = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];
        for (index, (node, [first, last])) in nodes.iter().zip(slots).enumerate() {
            node.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            node.run(&["CLUSTER", "ADDSLOTSRANGE", first, last]);
            let (_, bus): (String, String) = node.query(&["CONFIG", "GET", "cluster-port"]);
            for earlier in &nodes[..index] {
                earlier.run(&["CLUSTER", "MEET", "127.0.0.1", &node.port().to_string(), &bus]);
            }
        }
        let is_ready =
            |node: &Server| node.query::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok");
        wait_until("the cluster forms", || nodes.iter().all(is_ready));
        Self { nodes }
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", hosts(&self.nodes))
    }
}

fn hosts(servers: &[Server]) -> String {
    servers.iter().map(Server::address).collect::<Vec<_>>().join(",")
}
