from stepwire_temporal.gateway.protocols.threads import PREFIXES as PREFIXES
