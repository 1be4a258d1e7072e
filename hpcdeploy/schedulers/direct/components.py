"""With no scheduler, hosts need nothing of one."""

COMPONENTS = ()
