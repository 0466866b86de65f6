from stepwire_temporal.gateway.http import monitoring_app as monitoring_app
