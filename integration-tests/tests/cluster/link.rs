//! A link on loopback that can be cut.

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// While it is cut, nothing passes and nothing is refused.
pub struct Link {
    pub address: String,
    pub is_cut: watch::Sender<bool>,
    _task: JoinSet<()>,
}

impl Link {
    pub async fn to(target: String) -> Self {
        let (listener, is_cut) = (
            TcpListener::bind("127.0.0.1:0").await.unwrap(),
            watch::Sender::new(false),
        );
        let (address, state, mut task) = (
            listener.local_addr().unwrap().to_string(),
            is_cut.subscribe(),
            JoinSet::new(),
        );
        task.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(pass(near, target.clone(), state.clone()));
            }
        });
        Self {
            address,
            is_cut,
            _task: task,
        }
    }
}

async fn pass(mut near: TcpStream, target: String, mut is_cut: watch::Receiver<bool>) {
    let mut copy = std::pin::pin!(async {
        let mut far = TcpStream::connect(target).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, 1 << 16, 1 << 16).await
    });
    while is_cut.wait_for(|&is_cut| !is_cut).await.is_ok() {
        tokio::select! {
            biased;
            _ = async { drop(is_cut.wait_for(|&is_cut| is_cut).await) } => {}
            _ = &mut copy => return,
        }
    }
}
