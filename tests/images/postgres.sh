#!/bin/sh
# In place of the postgres image's entry point: it reads the same variables as root, and then becomes `postgres`.
set -eu
data=/var/lib/postgresql/data
as_postgres="setpriv --reuid postgres --regid 999 --clear-groups"
echo postgres:x:999:999::/:/bin/sh >> /etc/passwd
chown postgres "$data"

if [ ! -e "$data/PG_VERSION" ]; then
  install --owner postgres "$POSTGRES_PASSWORD_FILE" /tmp/password
  $as_postgres initdb "$data" --username "$POSTGRES_USER" --pwfile /tmp/password --auth scram-sha-256 \
    --encoding UTF8 --locale C --no-sync
  echo "CREATE DATABASE $POSTGRES_DB" | $as_postgres postgres --single -D "$data" postgres
  echo "host all all all scram-sha-256" >> "$data/pg_hba.conf"
fi
exec $as_postgres postgres -D "$data" -h 0.0.0.0 -k /tmp
