"""Each link's mean in SQL, by name."""

from fastglm.families import LINKS

MEANS = {name: link.mean_sql for name, link in LINKS.items()}
