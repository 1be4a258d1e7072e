"""Each network back end as a site would have set it up. The hosts are named after theirs."""

PACKAGES = {
    "netplan": ["netplan.io"],
    "manager": ["network-manager"],
    "networkd": [],
    "ifupdown": ["ifupdown"],
}
NAMES = {
    "netplan": "netplan",
    "manager": "NetworkManager",
    "networkd": "networkd",
    "ifupdown": "ifupdown",
}

# Each gives eth0 the address $1 and MTU 1500, and leaves the back end running and enabled.
SETUP = {
    "netplan": """
        rm -f /etc/systemd/network/*.network; mkdir -p /etc/netplan; umask 077
        echo "network: {version: 2, ethernets: {uplink: {match: {name: eth0}, mtu: 1500, addresses: [$1]}}}" \
          > /etc/netplan/50-site.yaml
        netplan generate; systemctl enable -q systemd-networkd; systemctl restart systemd-networkd
    """,
    "manager": """
        systemctl disable -q --now systemd-networkd.socket systemd-networkd
        printf '[device]\\nmanaged=1\\nkeep-configuration=no\\n' > /etc/NetworkManager/conf.d/site.conf
        systemctl restart NetworkManager
        nmcli connection add type ethernet con-name 'site: uplink' ifname eth0 ipv4.method manual ipv4.addresses $1
        nmcli connection up 'site: uplink'
    """,
    "networkd": """
        rm -f /etc/systemd/network/*.network
        printf "[Match]\\nName=eth0\\n[Link]\\nMTUBytes=1500\\n[Network]\\nAddress=$1\\n" \
          > /etc/systemd/network/50-site.network
        systemctl enable -q systemd-networkd; systemctl restart systemd-networkd
    """,
    "ifupdown": """
        systemctl disable -q --now systemd-networkd.socket systemd-networkd
        printf "auto eth0\\niface eth0 inet static\\n pre-up ip address flush eth0\\n address $1\\n mtu 1500\\n" \
          >> /etc/network/interfaces
        systemctl enable -q networking; ifup eth0
    """,
}


def set_up(lab, host, address):
    if PACKAGES[host]:
        lab.install(host, *PACKAGES[host])
    lab.sh(host, f"set -- {address}\n{SETUP[host]}")
